; The thread pool, and the loop over a program's steps. All memory is in 64-bit words.
;
; A pool is a row of cache lines:
;   0: taken   1: open (the number of the step on offer, or 0)   2: inside (workers at the step)
;   3: the step's code, arguments, context, tasks; then threads and the count of steps so far
;   4 + 2 t: the next task in thread t's share       5 + 2 t: its asleep flag, its lock, the pool and t
; A step is: code, tasks, a count n, a jump in steps and in words, n slots, and room for n pointers.
; The jump, unless it is 0, is made if the step leaves its last argument true.

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @give_way()

; Wait a moment. Every so often another thread may have the core.
define internal void @relax(i64 %spins) {
  $pause
  %phase = and i64 %spins, 63
  %due = icmp eq i64 %phase, 63
  br i1 %due, label %yield, label %done
yield:
  call i32 @give_way()
  br label %done
done:
  ret void
}

; Run one task, unless the run has been cancelled.
define internal void @perform(ptr %code, ptr %arguments, i64 %task, ptr %context, i64 %thread) {
  %failed = load atomic i64, ptr %context monotonic, align 8
  %cancelled = icmp eq i64 %failed, $cancelled
  br i1 %cancelled, label %done, label %run
run:
  call void %code(ptr %arguments, i64 %task, ptr %context, i64 %thread)
  br label %done
done:
  ret void
}

; Run the tasks of this thread's share, then what is left of the others'.
define internal void @work(ptr %pool, i64 %me) {
entry:
  %code.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 0
  %arguments.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 1
  %context.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 2
  %tasks.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 3
  %threads.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 4
  %code = load ptr, ptr %code.at
  %arguments = load ptr, ptr %arguments.at
  %context = load ptr, ptr %context.at
  %tasks = load i64, ptr %tasks.at
  %threads = load i64, ptr %threads.at
  %shares = getelementptr [8 x i64], ptr %pool, i64 4
  br label %share
share:
  %turn = phi i64 [0, %entry], [%turn.next, %emptied]
  %ahead = add i64 %me, %turn
  %owner = urem i64 %ahead, %threads
  %next.at = getelementptr [16 x i64], ptr %shares, i64 %owner
  %after = add i64 %owner, 1
  %scaled = mul i64 %after, %tasks
  %end = udiv i64 %scaled, %threads
  br label %claim
claim:
  %task = atomicrmw add ptr %next.at, i64 1 monotonic
  %exists = icmp ult i64 %task, %end
  br i1 %exists, label %run, label %emptied
run:
  call void @perform(ptr %code, ptr %arguments, i64 %task, ptr %context, i64 %me)
  br label %claim
emptied:
  %turn.next = add i64 %turn, 1
  %more = icmp ult i64 %turn.next, %threads
  br i1 %more, label %share, label %done
done:
  ret void
}

define void @worker(ptr %asleep) {
entry:
  %lock.at = getelementptr i64, ptr %asleep, i64 1
  %pool.at = getelementptr i64, ptr %asleep, i64 2
  %me.at = getelementptr i64, ptr %asleep, i64 3
  %lock = load ptr, ptr %lock.at
  %pool = load ptr, ptr %pool.at
  %me = load i64, ptr %me.at
  %open.at = getelementptr [8 x i64], ptr %pool, i64 1
  %inside.at = getelementptr [8 x i64], ptr %pool, i64 2
  br label %watch
watch:
  %seen = phi i64 [0, %entry], [%seen, %spin], [%open, %leave], [%seen, %sleep]
  %spins = phi i64 [0, %entry], [%spins.next, %spin], [0, %leave], [0, %sleep]
  %open = load atomic i64, ptr %open.at monotonic, align 8
  %new = icmp ugt i64 %open, %seen
  br i1 %new, label %enter, label %spin
spin:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins, $spins
  br i1 %patient, label %watch, label %sleep
sleep:
  ; A step that opens just now goes ahead without this thread, and the next one wakes it.
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %watch
enter:
  atomicrmw add ptr %inside.at, i64 1 seq_cst
  %still = load atomic i64, ptr %open.at seq_cst, align 8
  %same = icmp eq i64 %still, %open
  br i1 %same, label %help, label %leave
help:
  call void @work(ptr %pool, i64 %me)
  br label %leave
leave:
  atomicrmw sub ptr %inside.at, i64 1 seq_cst
  br label %watch
}

; Run every task of a step. It waits for the workers that have joined in, never for one that is late.
define internal void @spread(ptr %pool, ptr %code, ptr %arguments, ptr %context, i64 %tasks) {
entry:
  %several = icmp ugt i64 %tasks, 1
  br i1 %several, label %take, label %alone
take:
  %taken = atomicrmw xchg ptr %pool, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %describe, label %alone
alone:
  %task = phi i64 [0, %entry], [0, %take], [%task.next, %alone]
  call void @perform(ptr %code, ptr %arguments, i64 %task, ptr %context, i64 0)
  %task.next = add i64 %task, 1
  %left = icmp ult i64 %task.next, %tasks
  br i1 %left, label %alone, label %done
describe:
  %open.at = getelementptr [8 x i64], ptr %pool, i64 1
  %inside.at = getelementptr [8 x i64], ptr %pool, i64 2
  %code.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 0
  %arguments.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 1
  %context.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 2
  %tasks.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 3
  %threads.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 4
  %steps.at = getelementptr [8 x i64], ptr %pool, i64 3, i64 5
  %shares = getelementptr [8 x i64], ptr %pool, i64 4
  store ptr %code, ptr %code.at
  store ptr %arguments, ptr %arguments.at
  store ptr %context, ptr %context.at
  store i64 %tasks, ptr %tasks.at
  %threads = load i64, ptr %threads.at
  %steps = load i64, ptr %steps.at
  %step = add i64 %steps, 1
  store i64 %step, ptr %steps.at
  br label %deal
deal:
  %owner = phi i64 [0, %describe], [%owner.next, %deal]
  %next.at = getelementptr [16 x i64], ptr %shares, i64 %owner
  %scaled = mul i64 %owner, %tasks
  %first = udiv i64 %scaled, %threads
  store atomic i64 %first, ptr %next.at monotonic, align 8
  %owner.next = add i64 %owner, 1
  %undealt = icmp ult i64 %owner.next, %threads
  br i1 %undealt, label %deal, label %offer
offer:
  store atomic i64 %step, ptr %open.at seq_cst, align 8
  %too.many = icmp ugt i64 %threads, %tasks
  %needed = select i1 %too.many, i64 %tasks, i64 %threads
  br label %rouse
rouse:
  %sleeper = phi i64 [0, %offer], [%sleeper.next, %roused]
  %asleep.at = getelementptr [16 x i64], ptr %shares, i64 %sleeper, i64 8
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %roused, label %wake
wake:
  store atomic i64 0, ptr %asleep.at seq_cst, align 8
  %lock.at = getelementptr i64, ptr %asleep.at, i64 1
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %roused
roused:
  %sleeper.next = add i64 %sleeper, 1
  %others = icmp ult i64 %sleeper.next, %needed
  br i1 %others, label %rouse, label %join
join:
  call void @work(ptr %pool, i64 0)
  store atomic i64 0, ptr %open.at seq_cst, align 8
  br label %wait
wait:
  %spins = phi i64 [0, %join], [%spins.next, %spin]
  %inside = load atomic i64, ptr %inside.at seq_cst, align 8
  %empty = icmp eq i64 %inside, 0
  br i1 %empty, label %release, label %spin
spin:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %wait
release:
  store atomic i64 0, ptr %pool release, align 8
  br label %done
done:
  ret void
}

; `call` is: the pool, the first step, the number of steps, the table of array objects, and the context.
; The result is 0, or the number from 1 of the step in which a check failed.
define i64 @run(ptr %call) {
entry:
  %first.at = getelementptr i64, ptr %call, i64 1
  %steps.at = getelementptr i64, ptr %call, i64 2
  %table.at = getelementptr i64, ptr %call, i64 3
  %context = getelementptr i64, ptr %call, i64 4
  %pool = load ptr, ptr %call
  %first = load ptr, ptr %first.at
  %steps = load i64, ptr %steps.at
  %table = load ptr, ptr %table.at
  store i64 0, ptr %context
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %start], [%number.far, %decide]
  %step = phi ptr [%first, %entry], [%step.next, %start], [%step.far, %decide]
  %failed = load i64, ptr %context
  %sound = icmp eq i64 %failed, 0
  %more = icmp ult i64 %number, %steps
  %go = and i1 %sound, %more
  br i1 %go, label %read, label %done
read:
  %tasks.at = getelementptr i64, ptr %step, i64 1
  %count.at = getelementptr i64, ptr %step, i64 2
  %jump.at = getelementptr i64, ptr %step, i64 3
  %words.at = getelementptr i64, ptr %step, i64 4
  %slots = getelementptr i64, ptr %step, i64 5
  %code = load ptr, ptr %step
  %tasks = load i64, ptr %tasks.at
  %count = load i64, ptr %count.at
  %arguments = getelementptr i64, ptr %slots, i64 %count
  br label %bind
bind:
  %k = phi i64 [0, %read], [%k.next, %bind]
  %slot.at = getelementptr i64, ptr %slots, i64 %k
  %slot = load i64, ptr %slot.at
  %object.at = getelementptr i64, ptr %table, i64 %slot
  %object = load ptr, ptr %object.at
  %data.at = getelementptr i8, ptr %object, i64 $data_offset
  %data = load ptr, ptr %data.at
  %argument.at = getelementptr i64, ptr %arguments, i64 %k
  store ptr %data, ptr %argument.at
  %k.next = add i64 %k, 1
  %unbound = icmp ult i64 %k.next, %count
  br i1 %unbound, label %bind, label %start
start:
  call void @spread(ptr %pool, ptr %code, ptr %arguments, ptr %context, i64 %tasks)
  %number.next = add i64 %number, 1
  %step.next = getelementptr i64, ptr %arguments, i64 %count
  %jump = load i64, ptr %jump.at
  %may.jump = icmp ne i64 %jump, 0
  br i1 %may.jump, label %decide, label %next
decide:
  %flag = load i8, ptr %data
  %wanted = icmp ne i8 %flag, 0
  %fault = load i64, ptr %context
  %clean = icmp eq i64 %fault, 0
  %taken = and i1 %wanted, %clean
  %words = load i64, ptr %words.at
  %number.there = add i64 %number, %jump
  %step.there = getelementptr i64, ptr %step, i64 %words
  %number.far = select i1 %taken, i64 %number.there, i64 %number.next
  %step.far = select i1 %taken, ptr %step.there, ptr %step.next
  br label %next
done:
  %result = select i1 %sound, i64 0, i64 %number
  ret i64 %result
}
