; What TVM's code calls, on Tilery's threads, so that a module needs no TVM once it is compiled.

%Launch = type { ptr, ptr, i32 }             ; task, closure, a status that any task may set

@__TVMBackendParallelLaunch = constant ptr @launch
@__TVMBackendAllocWorkspace = constant ptr @allocate
@__TVMBackendFreeWorkspace = constant ptr @release

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare void @tilery_fail(ptr, i64, i64, i64)
declare i64 @tilery_member()
declare void @tilery_team(ptr, ptr)
declare i32 @tvm_kernel($parameters)

define internal void @member(ptr %launch) nounwind {
  %environment = alloca { ptr, i32 }
  %place = call i64 @tilery_member()
  %self = trunc i64 %place to i32
  %upper = lshr i64 %place, 32
  %members = trunc i64 %upper to i32
  %described = insertvalue { ptr, i32 } zeroinitializer, i32 %members, 1
  store { ptr, i32 } %described, ptr %environment
  %task = load ptr, ptr %launch
  %closure.at = getelementptr %Launch, ptr %launch, i32 0, i32 1
  %closure = load ptr, ptr %closure.at
  %status = call i32 %task(i32 %self, ptr %environment, ptr %closure)
  %status.at = getelementptr %Launch, ptr %launch, i32 0, i32 2
  atomicrmw or ptr %status.at, i32 %status monotonic
  ret void
}

define internal i32 @launch(ptr %task, ptr %closure, i32 %wanted) nounwind {
  %launch = alloca %Launch
  %with_task = insertvalue %Launch zeroinitializer, ptr %task, 0
  %described = insertvalue %Launch %with_task, ptr %closure, 1
  store %Launch %described, ptr %launch
  call void @tilery_team(ptr @member, ptr %launch)
  %status.at = getelementptr %Launch, ptr %launch, i32 0, i32 2
  %status = load i32, ptr %status.at
  ret i32 %status
}

define internal ptr @allocate(i32 %device, i32 %number, i64 %bytes, i32 %kind, i32 %bits) nounwind {
  %reach = add i64 %bytes, 63
  %rounded = and i64 %reach, -64
  %memory = call ptr @aligned_alloc(i64 64, i64 %rounded)
  ret ptr %memory
}

define internal i32 @release(i32 %device, i32 %number, ptr %memory) nounwind {
  call void @free(ptr %memory)
  ret i32 0
}

define void @kernel($parameters, ptr %record) nounwind {
entry:
  %status = call i32 @tvm_kernel($parameters)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done
report:
  call void @tilery_fail(ptr %record, i64 $failure, i64 0, i64 0)
  br label %done
done:
  ret void
}
