; The fast path of a call from Python: checks a tuple of NumPy arrays against a signature and runs.
; In Python, merely asking for an array's address costs more than all of this.

%Signature = type { ptr, i64, i64, i64, i64, ptr, i64, ptr, ptr, i64 }
; entry point, shared bytes, worker bytes, inputs, parameters, their descriptions,
; bound buffers, their addresses, numpy.ndarray, where an object header holds the type (its last word)
%Parameter = type { ptr, i64, i64, ptr }     ; dtype, bytes, rank, shape
%Array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }
; NumPy's array, after the object header: data, rank, shape, strides, base, dtype, flags

declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)
declare i32 @memcmp(ptr, ptr, i64)

define internal i1 @conforms(ptr %array, ptr %parameter.at, i1 %is_output) nounwind {
entry:
  %parameter = load %Parameter, ptr %parameter.at
  %fields = load %Array, ptr %array
  %wanted_dtype = extractvalue %Parameter %parameter, 0
  %wanted_rank = extractvalue %Parameter %parameter, 2
  %short_rank = extractvalue %Array %fields, 1
  %dtype = extractvalue %Array %fields, 5
  %flags = extractvalue %Array %fields, 6
  %rank = zext i32 %short_rank to i64
  %wanted_flags = select i1 %is_output, i32 u0x501, i32 u0x101   ; writable, aligned, C order
  %present = and i32 %flags, %wanted_flags
  %same_flags = icmp eq i32 %present, %wanted_flags
  %same_dtype = icmp eq ptr %dtype, %wanted_dtype
  %same_rank = icmp eq i64 %rank, %wanted_rank
  %same_kind = and i1 %same_flags, %same_dtype
  %plausible = and i1 %same_kind, %same_rank
  br i1 %plausible, label %sizes, label %no
sizes:
  %wanted_shape = extractvalue %Parameter %parameter, 3
  %shape = extractvalue %Array %fields, 2
  %length = mul i64 %rank, 8
  %difference = call i32 @memcmp(ptr %shape, ptr %wanted_shape, i64 %length)
  %same_shape = icmp eq i32 %difference, 0
  ret i1 %same_shape
no:
  ret i1 false
}

define internal { ptr, ptr } @span(ptr %buffers, ptr %parameters, i64 %position) nounwind {
  %start.at = getelementptr ptr, ptr %buffers, i64 %position
  %bytes.at = getelementptr %Parameter, ptr %parameters, i64 %position, i32 1
  %start = load ptr, ptr %start.at
  %bytes = load i64, ptr %bytes.at
  %end = getelementptr i8, ptr %start, i64 %bytes
  %half = insertvalue { ptr, ptr } poison, ptr %start, 0
  %both = insertvalue { ptr, ptr } %half, ptr %end, 1
  ret { ptr, ptr } %both
}

define internal i1 @overlaps_earlier(ptr %buffers, ptr %parameters, i64 %position) nounwind {
entry:
  %own = call { ptr, ptr } @span(ptr %buffers, ptr %parameters, i64 %position)
  %own_start = extractvalue { ptr, ptr } %own, 0
  %own_end = extractvalue { ptr, ptr } %own, 1
  br label %next
next:
  %earlier = phi i64 [0, %entry], [%following, %compare]
  %more = icmp slt i64 %earlier, %position
  br i1 %more, label %compare, label %done
compare:
  %other = call { ptr, ptr } @span(ptr %buffers, ptr %parameters, i64 %earlier)
  %other_start = extractvalue { ptr, ptr } %other, 0
  %other_end = extractvalue { ptr, ptr } %other, 1
  %starts_before = icmp ult ptr %own_start, %other_end
  %ends_after = icmp ugt ptr %own_end, %other_start
  %own_filled = icmp ne ptr %own_start, %own_end
  %other_filled = icmp ne ptr %other_start, %other_end
  %filled = and i1 %own_filled, %other_filled
  %crossing = and i1 %starts_before, %ends_after
  %overlap = and i1 %crossing, %filled
  %following = add i64 %earlier, 1
  br i1 %overlap, label %done, label %next
done:
  ret i1 %more
}

; Calls the entry point %repeats times with the GIL released, and returns the nanoseconds that took;
; -1 if the arrays cannot be used as they are, -2 if there is no memory for scratch.
define i64 @tilery_dispatch(ptr %signature.at, ptr %arrays, i64 %repeats) nounwind {
entry:
  %signature = load %Signature, ptr %signature.at
  %entry_point = extractvalue %Signature %signature, 0
  %shared_bytes = extractvalue %Signature %signature, 1
  %worker_bytes = extractvalue %Signature %signature, 2
  %inputs = extractvalue %Signature %signature, 3
  %count = extractvalue %Signature %signature, 4
  %parameters = extractvalue %Signature %signature, 5
  %bound_count = extractvalue %Signature %signature, 6
  %bound = extractvalue %Signature %signature, 7
  %ndarray = extractvalue %Signature %signature, 8
  %type_offset = extractvalue %Signature %signature, 9
  %total = add i64 %count, %bound_count
  %buffers = alloca ptr, i64 %total
  %given = call i64 @PyTuple_Size(ptr %arrays)
  %complete = icmp eq i64 %given, %count
  br i1 %complete, label %next, label %decline
next:
  %position = phi i64 [0, %entry], [%following, %take], [%following, %separate]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %identify, label %start
identify:
  %object = call ptr @PyTuple_GetItem(ptr %arrays, i64 %position)
  %type.at = getelementptr i8, ptr %object, i64 %type_offset
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %ndarray
  br i1 %is_array, label %check, label %decline
check:
  %array = getelementptr ptr, ptr %type.at, i64 1
  %parameter = getelementptr %Parameter, ptr %parameters, i64 %position
  %is_output = icmp sge i64 %position, %inputs
  %usable = call i1 @conforms(ptr %array, ptr %parameter, i1 %is_output)
  br i1 %usable, label %take, label %decline
take:
  %data = load ptr, ptr %array
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %position
  store ptr %data, ptr %buffer.at
  %following = add i64 %position, 1
  br i1 %is_output, label %separate, label %next
separate:
  %overlap = call i1 @overlaps_earlier(ptr %buffers, ptr %parameters, i64 %position)
  br i1 %overlap, label %decline, label %next
decline:
  ret i64 -1
start:
  %bound.at = getelementptr ptr, ptr %buffers, i64 %count
  %bound_bytes = mul i64 %bound_count, 8
  call void @llvm.memcpy(ptr %bound.at, ptr %bound, i64 %bound_bytes, i1 false)
  %thread = call ptr @PyEval_SaveThread()
  %before = call i64 @nanoseconds()
  br label %run
run:
  %done = phi i64 [1, %start], [%more_done, %run]
  %status = call i32 @tilery_run(ptr %entry_point, ptr %buffers, i64 %shared_bytes, i64 %worker_bytes)
  %succeeded = icmp eq i32 %status, 0
  %unfinished = icmp slt i64 %done, %repeats
  %again = and i1 %succeeded, %unfinished
  %more_done = add i64 %done, 1
  br i1 %again, label %run, label %finish
finish:
  %after = call i64 @nanoseconds()
  call void @PyEval_RestoreThread(ptr %thread)
  %elapsed = sub i64 %after, %before
  %result = select i1 %succeeded, i64 %elapsed, i64 -2
  ret i64 %result
}
