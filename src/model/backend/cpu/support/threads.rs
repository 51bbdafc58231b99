//! A parallel loop on rayon's threads, for work that lasts only microseconds.
//!
//! rayon puts an idle thread to sleep almost at once, and waking one can take longer than a whole
//! GEMM, above all in a virtual machine. Here idle threads spin instead. Each thread also starts on
//! the same part of every loop, so the rows that it wrote last are still in its own cache.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, RwLock, TryLockError};
use std::time::{Duration, Instant};

use rayon::Yield;
use rayon::iter::IndexedParallelIterator;
use rayon::iter::plumbing::{Producer, ProducerCallback};

/// An idle thread spins for this long, waiting for the next loop, before it may sleep.
const SPIN_TIME: Duration = Duration::from_millis(2);

/// Adds `par_for_each` to rayon's indexed iterators.
pub trait ParForEach: IndexedParallelIterator {
    /// Calls `work` on every item, like rayon's `for_each`, but keeps the threads awake afterwards.
    fn par_for_each(self, work: impl Fn(Self::Item) + Sync) {
        let len = self.len();
        self.with_producer(ParallelLoop { len, work });
    }
}

impl<I: IndexedParallelIterator> ParForEach for I {}

/// Cuts `0..total` into `parts` nearly equal ranges, and returns the one at `index`.
pub fn nth_part(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// Takes a lock that is only ever held for a moment, without going to sleep for it.
pub fn spin_lock<T>(lock: &Mutex<T>) -> MutexGuard<'_, T> {
    loop {
        match lock.try_lock() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => std::thread::yield_now(),
        }
    }
}

/// The callback to which rayon hands an iterator's `len` items, as a producer that can be split.
struct ParallelLoop<F> {
    len: usize,
    work: F,
}

/// One thread's part of a loop. The owner takes items from the front, and threads that have emptied
/// their own queues steal from the back. The alignment keeps two queues out of one cache line.
#[repr(align(128))]
struct WorkQueue<P: Producer> {
    remaining: Mutex<Option<PendingItems<P>>>,
}

/// The items that are left in a queue. A rayon producer does not know its own length.
struct PendingItems<P> {
    items: P,
    len: usize,
}

impl<P: Producer> WorkQueue<P> {
    /// Removes up to `max_items` items, or returns `None` if the queue is empty.
    fn take(&self, is_owner: bool, max_items: usize) -> Option<P> {
        let mut remaining = spin_lock(&self.remaining);
        let PendingItems { items, len } = remaining.take()?;
        if len <= max_items {
            return Some(items);
        }
        let (front, back) = items.split_at(if is_owner { max_items } else { len - max_items });
        let (taken, kept) = if is_owner { (front, back) } else { (back, front) };
        *remaining = Some(PendingItems { items: kept, len: len - max_items });
        Some(taken)
    }
}

impl<T, F: Fn(T) + Sync> ProducerCallback<T> for ParallelLoop<F> {
    type Output = ();

    fn callback<P: Producer<Item = T>>(self, mut items: P) {
        let Self { mut len, work } = self;
        let chunk_len = items.min_len().max(1);
        let threads = rayon::current_num_threads().min(len / chunk_len);
        if threads <= 1 {
            return items.into_iter().for_each(work);
        }
        let mut queues = Vec::with_capacity(threads);
        for queues_left in (1..=threads).rev() {
            let queue_len = len / queues_left;
            let (queued, rest) = items.split_at(queue_len);
            let pending = PendingItems { items: queued, len: queue_len };
            queues.push(WorkQueue { remaining: Mutex::new(Some(pending)) });
            items = rest;
            len -= queue_len;
        }
        // A thread empties its own queue, and then each of the others.
        let drain = |thread: usize| {
            for offset in 0..threads {
                let queue = &queues[(thread + offset) % threads];
                while let Some(taken) = queue.take(offset == 0, chunk_len) {
                    taken.into_iter().for_each(&work);
                }
            }
        };
        run_with_workers(threads - 1, &drain, &RwLock::new(()));
    }
}

/// Calls `drain(0)` on this thread, and offers `drain(1)` to `drain(workers)` to other threads.
///
/// A worker holds a read lock on `busy` while it drains, so this thread can spin until all are done.
/// Unlike a counter, the lock is also released if a worker panics.
fn run_with_workers(workers: usize, drain: &(dyn Fn(usize) + Sync), busy: &RwLock<()>) {
    if workers == 0 {
        drain(0);
        while busy.try_write().is_err() {
            std::thread::yield_now();
        }
        return;
    }
    rayon::join_context(
        |_| run_with_workers(workers - 1, drain, busy),
        |context| {
            // If no other thread took this job, the calling thread has already done its items.
            if context.migrated() {
                stay_awake();
                if let Ok(_busy) = busy.try_read() {
                    drain(workers);
                }
            }
        },
    );
}

/// Makes this thread poll for work after its present job, until it has been idle for `SPIN_TIME`.
fn stay_awake() {
    thread_local!(static IS_POLLING: Cell<bool> = const { Cell::new(false) });
    if IS_POLLING.get() {
        return;
    }
    let spawning_thread = rayon::current_thread_index();
    rayon::spawn(move || {
        // Another thread that steals this job has something of its own to get back to.
        if rayon::current_thread_index() != spawning_thread || IS_POLLING.replace(true) {
            return;
        }
        let mut last_worked = Instant::now();
        while last_worked.elapsed() < SPIN_TIME {
            if rayon::yield_now() == Some(Yield::Executed) {
                last_worked = Instant::now();
            } else {
                std::thread::yield_now();
            }
        }
        IS_POLLING.set(false);
    });
}

#[cfg(test)]
mod tests {
    use rayon::ThreadPoolBuilder;
    use rayon::prelude::*;

    use super::*;

    #[test]
    fn every_item_is_visited_once() {
        for threads in [1, 2, 5] {
            let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            for (length, min_len) in [(0, 1), (1, 1), (7, 1), (7, 3), (1000, 1), (1000, 64)] {
                let mut sums = vec![0; length];
                pool.install(|| {
                    let items = sums.par_iter_mut().enumerate().with_min_len(min_len);
                    items.par_for_each(|(index, sum)| *sum += index + 1);
                });
                assert_eq!(sums, (1..=length).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    #[should_panic(expected = "the last item")]
    fn a_panic_on_any_thread_reaches_the_caller() {
        let pool = ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        pool.install(|| {
            (0..8).into_par_iter().par_for_each(|item| {
                std::thread::sleep(Duration::from_millis(1));
                assert!(item < 7, "the last item");
            })
        });
    }
}
