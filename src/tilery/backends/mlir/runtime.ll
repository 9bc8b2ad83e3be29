; As much of OpenMP's runtime as MLIR's parallel loops call, on Tilery's threads.

%Fork = type { ptr, ptr }                    ; the outlined region, and the structure of what it captures

declare i64 @tilery_member()
declare void @tilery_team(ptr, ptr)

define internal void @member(ptr %fork) nounwind {
  %thread = alloca i32
  store i32 0, ptr %thread
  %region = load ptr, ptr %fork
  %captured.at = getelementptr %Fork, ptr %fork, i32 0, i32 1
  %captured = load ptr, ptr %captured.at
  call void %region(ptr %thread, ptr %thread, ptr %captured)
  ret void
}

define void @__kmpc_fork_call(ptr %location, i32 %count, ptr %region, ...) nounwind {
  %fork = alloca %Fork
  %rest = alloca [4 x i64]                   ; a va_list
  call void @llvm.va_start(ptr %rest)
  %captured = va_arg ptr %rest, ptr
  call void @llvm.va_end(ptr %rest)
  %with_region = insertvalue %Fork poison, ptr %region, 0
  %described = insertvalue %Fork %with_region, ptr %captured, 1
  store %Fork %described, ptr %fork
  call void @tilery_team(ptr @member, ptr %fork)
  ret void
}

; Narrows the inclusive bounds, which start at 0, to this member's share.
define void @__kmpc_for_static_init_8u(ptr %location, i32 %thread, i32 %schedule, ptr %is_last, ptr %lower, ptr %upper,
                                       ptr %stride, i64 %step, i64 %chunk) nounwind {
  %place = call i64 @tilery_member()
  %self = and i64 %place, 4294967295
  %members = lshr i64 %place, 32
  %last = load i64, ptr %upper
  %count = add i64 %last, 1
  %scaled_begin = mul i64 %count, %self
  %scaled_end = add i64 %scaled_begin, %count
  %begin = udiv i64 %scaled_begin, %members
  %end = udiv i64 %scaled_end, %members
  %own_last = sub i64 %end, 1
  store i64 %begin, ptr %lower
  store i64 %own_last, ptr %upper
  ret void
}

define void @__kmpc_for_static_fini(ptr %location, i32 %thread) nounwind {
  ret void
}

; A region holds one loop, so its end is the only barrier.
define void @__kmpc_barrier(ptr %location, i32 %thread) nounwind {
  ret void
}

define i32 @__kmpc_global_thread_num(ptr %location) nounwind {
  ret i32 0
}
