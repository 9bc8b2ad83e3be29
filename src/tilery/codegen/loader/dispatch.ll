; The fast path of a call from Python: checks a tuple of NumPy arrays, torch tensors and numbers against a
; signature, and runs the entry point. dispatcher.py fills in the signature, and says what this gains.

%Signature = type {
  ptr,   ;  0 the entry point
  i64,   ;  1 bytes of scratch that the threads share
  i64,   ;  2 bytes of scratch for each thread
  i64,   ;  3 the number of parameters: the inputs, then the outputs
  ptr,   ;  4 a %Parameter for each
  i64,   ;  5 the number of bound buffers (weights), which follow the arguments
  ptr,   ;  6 their addresses
  ptr,   ;  7 the type numpy.ndarray
  i64,   ;  8 the offset of the type pointer in a Python object, which is the last word of its header
  ptr,   ;  9 the Python function that raises the error of a failed check
  i64,   ; 10 whether outputs may overlap other arguments
  i64,   ; 11 for a tile kernel, the estimated nanoseconds of a launch; -1 for a graph
  i64    ; 12 the most threads that a call may use
}

; The NumPy dtype object, its size in bytes, the rank, the shape, the dtype as a DLDataType, and whether the code
; writes it, as it does an output or a state.
; In place of a rank: -1 for an array of any shape, -2 for an int, -3 for a float.
%Parameter = type { ptr, i64, i64, ptr, i64, i64 }

; NumPy's PyArrayObject, after the object header: data, rank, shape, strides, base, dtype, flags.
; Of the flags, 0x1 is C order, 0x100 aligned and 0x400 writable. dispatcher.py tests all this when it loads.
%Array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }

; DLPack's DLTensor: data, device type, device number, rank, dtype, shape, strides in elements, byte offset.
%DLTensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }

declare i32 @PyErr_CheckSignals()
declare void @PyErr_Clear()
declare ptr @PyErr_Occurred()
declare double @PyFloat_AsDouble(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare i64 @pthread_self()

@three_integers = private constant [4 x i8] c"LLL\00"
@tilery_main_thread = global i64 0           ; the only thread on which Python runs signal handlers

; Whether DLPack strides are those of a contiguous row-major tensor. Null strides mean that they are.
define internal i1 @is_row_major(i32 %rank, ptr %shape, ptr %strides) nounwind {
entry:
  %implied = icmp eq ptr %strides, null
  br i1 %implied, label %yes, label %next
next:
  %remaining = phi i32 [%rank, %entry], [%axis, %compare]
  %expected = phi i64 [1, %entry], [%product, %compare]
  %more = icmp sgt i32 %remaining, 0
  br i1 %more, label %compare, label %yes
compare:
  %axis = sub i32 %remaining, 1
  %size.at = getelementptr i64, ptr %shape, i32 %axis
  %stride.at = getelementptr i64, ptr %strides, i32 %axis
  %size = load i64, ptr %size.at
  %stride = load i64, ptr %stride.at
  %product = mul i64 %expected, %size
  %is_unused = icmp eq i64 %size, 1
  %matches = icmp eq i64 %stride, %expected
  %fits = or i1 %is_unused, %matches
  br i1 %fits, label %next, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; Fills %array from a DLTensor, so that it can be checked as a NumPy array is. Unless the tensor has the
; parameter's dtype and is aligned, row-major and in host memory, it gets no flags, and so fails @conforms.
define internal void @describe_tensor(ptr %array, ptr %tensor.at, ptr %parameter.at) nounwind {
  %tensor = load %DLTensor, ptr %tensor.at
  %parameter = load %Parameter, ptr %parameter.at
  %storage = extractvalue %DLTensor %tensor, 0
  %device = extractvalue %DLTensor %tensor, 1
  %rank = extractvalue %DLTensor %tensor, 3
  %short_code = extractvalue %DLTensor %tensor, 4
  %shape = extractvalue %DLTensor %tensor, 5
  %strides = extractvalue %DLTensor %tensor, 6
  %offset = extractvalue %DLTensor %tensor, 7
  %dtype = extractvalue %Parameter %parameter, 0
  %element_bytes = extractvalue %Parameter %parameter, 1
  %wanted_code = extractvalue %Parameter %parameter, 4
  %data = getelementptr i8, ptr %storage, i64 %offset
  %address = ptrtoint ptr %data to i64
  %low_bits = sub i64 %element_bytes, 1
  %excess = and i64 %address, %low_bits
  %code = zext i32 %short_code to i64
  %is_aligned = icmp eq i64 %excess, 0
  %is_cpu = icmp eq i32 %device, 1
  %has_memory = icmp ne ptr %storage, null
  %is_on_host = and i1 %is_cpu, %has_memory
  %same_dtype = icmp eq i64 %code, %wanted_code
  %is_dense = call i1 @is_row_major(i32 %rank, ptr %shape, ptr %strides)
  %is_reachable = and i1 %is_aligned, %is_on_host
  %is_alike = and i1 %same_dtype, %is_dense
  %usable = and i1 %is_reachable, %is_alike
  %flags = select i1 %usable, i32 u0x501, i32 0
  %with_data = insertvalue %Array zeroinitializer, ptr %data, 0
  %with_rank = insertvalue %Array %with_data, i32 %rank, 1
  %with_shape = insertvalue %Array %with_rank, ptr %shape, 2
  %with_dtype = insertvalue %Array %with_shape, ptr %dtype, 5
  %fields = insertvalue %Array %with_dtype, i32 %flags, 6
  store %Array %fields, ptr %array
  ret void
}

; Whether an array has a parameter's dtype and shape, and can be used in place.
define internal i1 @conforms(ptr %array, ptr %parameter.at) nounwind {
entry:
  %parameter = load %Parameter, ptr %parameter.at
  %fields = load %Array, ptr %array
  %wanted_dtype = extractvalue %Parameter %parameter, 0
  %wanted_rank = extractvalue %Parameter %parameter, 2
  %short_rank = extractvalue %Array %fields, 1
  %dtype = extractvalue %Array %fields, 5
  %flags = extractvalue %Array %fields, 6
  %rank = zext i32 %short_rank to i64
  %written = extractvalue %Parameter %parameter, 5
  %is_written = trunc i64 %written to i1
  %wanted_flags = select i1 %is_written, i32 u0x501, i32 u0x101   ; writable, aligned, C order
  %present = and i32 %flags, %wanted_flags
  %same_flags = icmp eq i32 %present, %wanted_flags
  %same_dtype = icmp eq ptr %dtype, %wanted_dtype
  %same_rank = icmp eq i64 %rank, %wanted_rank
  %same_kind = and i1 %same_flags, %same_dtype
  %any_shape = icmp eq i64 %wanted_rank, -1
  %plausible = and i1 %same_kind, %same_rank
  %settled = and i1 %same_kind, %any_shape
  br i1 %plausible, label %sizes, label %decided
sizes:
  %wanted_shape = extractvalue %Parameter %parameter, 3
  %shape = extractvalue %Array %fields, 2
  %length = mul i64 %rank, 8
  %difference = call i32 @memcmp(ptr %shape, ptr %wanted_shape, i64 %length)
  %same_shape = icmp eq i32 %difference, 0
  ret i1 %same_shape
decided:
  ret i1 %settled
}

define internal i64 @bytes_of(ptr %array, i64 %element_bytes) nounwind {
entry:
  %fields = load %Array, ptr %array
  %rank = extractvalue %Array %fields, 1
  %shape = extractvalue %Array %fields, 2
  br label %next
next:
  %axis = phi i32 [0, %entry], [%following, %multiply]
  %bytes = phi i64 [%element_bytes, %entry], [%product, %multiply]
  %more = icmp slt i32 %axis, %rank
  br i1 %more, label %multiply, label %done
multiply:
  %size.at = getelementptr i64, ptr %shape, i32 %axis
  %size = load i64, ptr %size.at
  %product = mul i64 %bytes, %size
  %following = add i32 %axis, 1
  br label %next
done:
  ret i64 %bytes
}

; The start and end addresses of the argument at %position.
define internal { ptr, ptr } @span(ptr %buffers, ptr %sizes, i64 %position) nounwind {
  %start.at = getelementptr ptr, ptr %buffers, i64 %position
  %bytes.at = getelementptr i64, ptr %sizes, i64 %position
  %start = load ptr, ptr %start.at
  %bytes = load i64, ptr %bytes.at
  %end = getelementptr i8, ptr %start, i64 %bytes
  %half = insertvalue { ptr, ptr } poison, ptr %start, 0
  %both = insertvalue { ptr, ptr } %half, ptr %end, 1
  ret { ptr, ptr } %both
}

; Whether the argument at %position shares a byte with another.
define internal i1 @overlaps_another(ptr %buffers, ptr %sizes, i64 %count, i64 %position) nounwind {
entry:
  %own = call { ptr, ptr } @span(ptr %buffers, ptr %sizes, i64 %position)
  %own_start = extractvalue { ptr, ptr } %own, 0
  %own_end = extractvalue { ptr, ptr } %own, 1
  br label %next
next:
  %place = phi i64 [0, %entry], [%following, %compare]
  %more = icmp slt i64 %place, %count
  br i1 %more, label %compare, label %done
compare:
  %other = call { ptr, ptr } @span(ptr %buffers, ptr %sizes, i64 %place)
  %other_start = extractvalue { ptr, ptr } %other, 0
  %other_end = extractvalue { ptr, ptr } %other, 1
  %starts_before = icmp ult ptr %own_start, %other_end
  %ends_after = icmp ugt ptr %own_end, %other_start
  %own_filled = icmp ne ptr %own_start, %own_end
  %other_filled = icmp ne ptr %other_start, %other_end
  %filled = and i1 %own_filled, %other_filled
  %crossing = and i1 %starts_before, %ends_after
  %shares = and i1 %crossing, %filled
  %is_another = icmp ne i64 %place, %position
  %overlap = and i1 %shares, %is_another
  %following = add i64 %place, 1
  br i1 %overlap, label %done, label %next
done:
  ret i1 %more
}

; Whether an argument that the code writes shares a byte with another.
define internal i1 @has_overlap(ptr %parameters, ptr %buffers, ptr %sizes, i64 %count) nounwind {
entry:
  br label %next
next:
  %position = phi i64 [0, %entry], [%following, %classify], [%following, %compare]
  %following = add i64 %position, 1
  %more = icmp slt i64 %position, %count
  br i1 %more, label %classify, label %done
classify:
  %written.at = getelementptr %Parameter, ptr %parameters, i64 %position, i32 5
  %written = load i64, ptr %written.at
  %is_written = trunc i64 %written to i1
  br i1 %is_written, label %compare, label %next
compare:
  %overlap = call i1 @overlaps_another(ptr %buffers, ptr %sizes, i64 %count, i64 %position)
  br i1 %overlap, label %done, label %next
done:
  ret i1 %more
}

; Called between kernels, so that Ctrl-C need not wait for a whole graph. Every tenth of a second it takes the GIL
; and runs Python's signal handlers. If one raises, the call's record gets -1 as its failed check, and the program
; returns. The word before the record is the time of the last such poll, or of the start of the call.
define void @tilery_poll(ptr %record) nounwind {
entry:
  %last.at = getelementptr i64, ptr %record, i64 -1
  %last = load i64, ptr %last.at
  %now = call i64 @nanoseconds()
  %elapsed = sub i64 %now, %last
  %is_due = icmp sgt i64 %elapsed, 100000000
  br i1 %is_due, label %due, label %done
due:
  store i64 %now, ptr %last.at
  %self = call i64 @pthread_self()
  %main = load i64, ptr @tilery_main_thread
  %is_main = icmp eq i64 %self, %main
  %failure = load i64, ptr %record
  %is_running = icmp eq i64 %failure, 0
  %may_handle = and i1 %is_main, %is_running
  br i1 %may_handle, label %handle, label %done
handle:
  %state = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %state)
  %outcome = sext i32 %status to i64
  store i64 %outcome, ptr %record
  br label %done
done:
  ret void
}

; Checks the arguments, calls the entry point %repeats times with the GIL released, and returns the nanoseconds that
; this took. It returns -1 if an argument cannot be used as it is, and -2 if scratch cannot be allocated. A failed
; run-time check sets a Python exception, and so may a signal handler.
;
; %read_tensor is DLPack's dltensor_from_py_object_no_sync, for the arguments that are not NumPy's; or null.
;
; The entry point gets an array of words: the arguments, the bound buffers, and the address of the call's %Record.
; The record is followed by each argument's size in bytes.
define i64 @tilery_dispatch(ptr %signature.at, ptr %arrays, i64 %repeats, ptr %read_tensor) nounwind {
entry:
  %signature = load %Signature, ptr %signature.at
  %entry_point = extractvalue %Signature %signature, 0
  %shared_bytes = extractvalue %Signature %signature, 1
  %worker_bytes = extractvalue %Signature %signature, 2
  %count = extractvalue %Signature %signature, 3
  %parameters = extractvalue %Signature %signature, 4
  %bound_count = extractvalue %Signature %signature, 5
  %bound = extractvalue %Signature %signature, 6
  %ndarray = extractvalue %Signature %signature, 7
  %type_offset = extractvalue %Signature %signature, 8
  %report = extractvalue %Signature %signature, 9
  %may_overlap = extractvalue %Signature %signature, 10
  %last_time = extractvalue %Signature %signature, 11
  %total = add i64 %count, %bound_count
  %slots = add i64 %total, 1
  %buffers = alloca ptr, i64 %slots
  %described = alloca %Array
  %tensor = alloca %DLTensor
  %words = add i64 %count, 4
  %last_poll.at = alloca i64, i64 %words
  %record = getelementptr i64, ptr %last_poll.at, i64 1
  %sizes = getelementptr %Record, ptr %record, i64 1
  store i64 0, ptr %record
  %given = call i64 @PyTuple_Size(ptr %arrays)
  %complete = icmp eq i64 %given, %count
  br i1 %complete, label %next, label %decline
next:
  %position = phi i64 [0, %entry], [%following, %take], [%following, %converted]
  %all_bytes = phi i64 [0, %entry], [%more_bytes, %take], [%all_bytes, %converted]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %classify, label %gathered
classify:
  %object = call ptr @PyTuple_GetItem(ptr %arrays, i64 %position)
  %parameter = getelementptr %Parameter, ptr %parameters, i64 %position
  %description = load %Parameter, ptr %parameter
  %form = extractvalue %Parameter %description, 2
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %position
  %bytes.at = getelementptr i64, ptr %sizes, i64 %position
  %following = add i64 %position, 1
  switch i64 %form, label %identify [i64 -2, label %integer
                                     i64 -3, label %real]
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %object)
  store i64 %whole, ptr %buffer.at
  br label %converted
real:
  %number = call double @PyFloat_AsDouble(ptr %object)
  store double %number, ptr %buffer.at
  br label %converted
converted:
  store i64 0, ptr %bytes.at
  %error = call ptr @PyErr_Occurred()
  %fits = icmp eq ptr %error, null
  br i1 %fits, label %next, label %decline
identify:
  %type.at = getelementptr i8, ptr %object, i64 %type_offset
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %ndarray
  %after_header = getelementptr ptr, ptr %type.at, i64 1
  br i1 %is_array, label %check, label %other
other:
  %takes_tensors = icmp ne ptr %read_tensor, null
  br i1 %takes_tensors, label %read, label %decline
read:
  %read_status = call i32 %read_tensor(ptr %object, ptr %tensor)
  %was_read = icmp eq i32 %read_status, 0
  br i1 %was_read, label %describe, label %unreadable
unreadable:
  call void @PyErr_Clear()                     ; the slow path will say what is wrong with it
  br label %decline
describe:
  call void @describe_tensor(ptr %described, ptr %tensor, ptr %parameter)
  br label %check
check:
  %array = phi ptr [%after_header, %identify], [%described, %describe]
  %usable = call i1 @conforms(ptr %array, ptr %parameter)
  br i1 %usable, label %take, label %decline
take:
  %data = load ptr, ptr %array
  store ptr %data, ptr %buffer.at
  %element_bytes = extractvalue %Parameter %description, 1
  %bytes = call i64 @bytes_of(ptr %array, i64 %element_bytes)
  store i64 %bytes, ptr %bytes.at
  %more_bytes = add i64 %all_bytes, %bytes
  br label %next
gathered:
  %must_be_apart = icmp eq i64 %may_overlap, 0
  br i1 %must_be_apart, label %separate, label %start
separate:
  %overlap = call i1 @has_overlap(ptr %parameters, ptr %buffers, ptr %sizes, i64 %count)
  br i1 %overlap, label %decline, label %start
decline:
  ret i64 -1
start:
  %bound.at = getelementptr ptr, ptr %buffers, i64 %count
  %bound_bytes = mul i64 %bound_count, 8
  call void @llvm.memcpy(ptr %bound.at, ptr %bound, i64 %bound_bytes, i1 false)
  %record.at = getelementptr ptr, ptr %buffers, i64 %total
  store ptr %record, ptr %record.at
  ; A tile kernel's grid does not say how much work it is. If its last launch took under 5 us and the arguments total
  ; under 256 KiB, the thread pool is skipped: waking it would cost more than it saves.
  %was_short = icmp ult i64 %last_time, 5000
  %is_small = icmp ult i64 %all_bytes, 262144
  %single_threaded = and i1 %was_short, %is_small
  %chosen = load atomic i64, ptr @tilery_threads monotonic, align 8
  %most_threads = extractvalue %Signature %signature, 12
  %allowed = call i64 @llvm.umin(i64 %chosen, i64 %most_threads)
  %threads = select i1 %single_threaded, i64 1, i64 %allowed
  %thread = call ptr @PyEval_SaveThread()
  %before = call i64 @nanoseconds()
  store i64 %before, ptr %last_poll.at
  br label %run
run:
  %done = phi i64 [1, %start], [%more_done, %continue]
  %status = call i32 @tilery_run(ptr %entry_point, ptr %buffers, i64 %shared_bytes, i64 %worker_bytes, i64 %threads)
  %succeeded = icmp eq i32 %status, 0
  %unfinished = icmp slt i64 %done, %repeats
  %again = and i1 %succeeded, %unfinished
  %more_done = add i64 %done, 1
  br i1 %again, label %between, label %finish
between:
  ; A poll reads the clock, which would show in the time of a tiny program. So it happens only when the number of runs
  ; has at most six significant bits, which is 32 times for each doubling.
  %leading = call i64 @llvm.ctlz(i64 %done, i1 false)
  %trailing = call i64 @llvm.cttz(i64 %done, i1 false)
  %zeros = add i64 %leading, %trailing
  %should_poll = icmp uge i64 %zeros, 58
  br i1 %should_poll, label %poll, label %continue
poll:
  call void @tilery_poll(ptr %record)
  br label %continue
continue:
  %failure = load i64, ptr %record
  %is_running = icmp eq i64 %failure, 0
  br i1 %is_running, label %run, label %finish
finish:
  %after = call i64 @nanoseconds()
  call void @PyEval_RestoreThread(ptr %thread)
  %elapsed = sub i64 %after, %before
  %is_tile_kernel = icmp sge i64 %last_time, 0
  ; Updates the estimate of a launch's time. A launch of under 20 us on the pool may be all overhead, so the estimate
  ; then decays by 1/32 each time, until it is low enough for a single thread to be tried again.
  %is_short = icmp ult i64 %elapsed, 20000
  %used_pool = xor i1 %single_threaded, true
  %decays = and i1 %is_short, %used_pool
  %least = call i64 @llvm.umin(i64 %elapsed, i64 %last_time)
  %decay = lshr i64 %least, 5
  %decayed = sub i64 %least, %decay
  %estimate = select i1 %decays, i64 %decayed, i64 %elapsed
  %remembered = select i1 %is_tile_kernel, i64 %estimate, i64 -1
  %last_time.at = getelementptr %Signature, ptr %signature.at, i32 0, i32 11
  store i64 %remembered, ptr %last_time.at
  %outcome = load %Record, ptr %record
  %failed_check = extractvalue %Record %outcome, 0
  %passed = icmp sle i64 %failed_check, 0      ; at -1, a signal handler has raised already
  br i1 %passed, label %return, label %raise
raise:
  %first = extractvalue %Record %outcome, 1
  %second = extractvalue %Record %outcome, 2
  call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %report, ptr @three_integers, i64 %failed_check, i64 %first, i64 %second)
  br label %return
return:
  %result = select i1 %succeeded, i64 %elapsed, i64 -2
  ret i64 %result
}

; @tilery_dispatch for one run, as a CPython built-in function (METH_O).
; Its `self` is a tuple of two addresses: the signature and %read_tensor.
define ptr @tilery_attempt(ptr %self, ptr %arrays) nounwind {
entry:
  %first = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %second = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %signature = call ptr @PyLong_AsVoidPtr(ptr %first)
  %read_tensor = call ptr @PyLong_AsVoidPtr(ptr %second)
  %elapsed = call i64 @tilery_dispatch(ptr %signature, ptr %arrays, i64 1, ptr %read_tensor)
  %error = call ptr @PyErr_Occurred()
  %passed = icmp eq ptr %error, null
  br i1 %passed, label %return, label %raise
return:
  %result = call ptr @PyLong_FromLongLong(i64 %elapsed)
  ret ptr %result
raise:
  ret ptr null
}

; An entry point for testing the layout of %Array: writes the address of its first buffer into its second.
define void @tilery_probe(ptr %buffers, ptr %shared, ptr %workers) nounwind {
  %address = load ptr, ptr %buffers
  %report.at = getelementptr ptr, ptr %buffers, i64 1
  %report = load ptr, ptr %report.at
  store ptr %address, ptr %report
  ret void
}
