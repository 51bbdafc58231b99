//! A parallel loop for work that lasts microseconds.
//!
//! rayon puts an idle thread to sleep almost at once, and waking one can take longer than a whole
//! matrix product, above all in a virtual machine. Here threads wait awake. Each also starts on the
//! same share of every loop, so the rows that it wrote last are still in its own cache.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, RwLock, TryLockError};
use std::time::{Duration, Instant};

use rayon::Yield;
use rayon::iter::IndexedParallelIterator;
use rayon::iter::plumbing::{Producer, ProducerCallback};

/// How long a thread with nothing to do waits for the next loop before it may sleep.
const PATIENCE: Duration = Duration::from_millis(2);

pub trait Spread: IndexedParallelIterator {
    /// As `for_each`.
    fn spread(self, work: impl Fn(Self::Item) + Sync) {
        let length = self.len();
        self.with_producer(Loop { length, work });
    }
}

impl<I: IndexedParallelIterator> Spread for I {}

/// Takes a lock that is only ever held for a moment, without going to sleep for it.
pub fn lock_awake<T>(lock: &Mutex<T>) -> MutexGuard<'_, T> {
    loop {
        match lock.try_lock() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => std::thread::yield_now(),
        }
    }
}

struct Loop<F> {
    length: usize,
    work: F,
}

/// Its owner takes items from the front, and threads that have finished theirs from the back.
#[repr(align(128))]
struct Share<P: Producer> {
    left: Mutex<Option<(P, usize)>>,
}

impl<P: Producer> Share<P> {
    fn take(&self, is_owner: bool, most: usize) -> Option<P> {
        let mut left = lock_awake(&self.left);
        let (items, count) = left.take()?;
        if count <= most {
            return Some(items);
        }
        let (front, back) = items.split_at(if is_owner { most } else { count - most });
        let (taken, kept) = if is_owner { (front, back) } else { (back, front) };
        *left = Some((kept, count - most));
        Some(taken)
    }
}

impl<T, F: Fn(T) + Sync> ProducerCallback<T> for Loop<F> {
    type Output = ();

    fn callback<P: Producer<Item = T>>(self, mut items: P) {
        let Self { mut length, work } = self;
        let bite = items.min_len().max(1);
        let threads = rayon::current_num_threads().min(length / bite);
        if threads <= 1 {
            return items.into_iter().for_each(work);
        }
        let mut shares = Vec::with_capacity(threads);
        for remaining in (1..=threads).rev() {
            let count = length / remaining;
            let (own, rest) = items.split_at(count);
            shares.push(Share { left: Mutex::new(Some((own, count))) });
            (items, length) = (rest, length - count);
        }
        let drain = |thread: usize| {
            for offset in 0..threads {
                while let Some(taken) = shares[(thread + offset) % threads].take(offset == 0, bite)
                {
                    taken.into_iter().for_each(&work);
                }
            }
        };
        run_with_helpers(threads - 1, &drain, &RwLock::new(()));
    }
}

/// A helper holds `working` for reading, which also lets go if the helper panics.
fn run_with_helpers(helpers: usize, drain: &(dyn Fn(usize) + Sync), working: &RwLock<()>) {
    if helpers == 0 {
        drain(0);
        while working.try_write().is_err() {
            std::thread::yield_now();
        }
        return;
    }
    rayon::join_context(
        |_| run_with_helpers(helpers - 1, drain, working),
        |context| {
            if context.migrated() {
                stay_awake();
                if let Ok(_working) = working.try_read() {
                    drain(helpers);
                }
            }
        },
    );
}

/// Has this thread look for work, once its present job is over, until `PATIENCE` runs out.
fn stay_awake() {
    thread_local!(static LOOKING: Cell<bool> = const { Cell::new(false) });
    if LOOKING.get() {
        return;
    }
    let asker = rayon::current_thread_index();
    rayon::spawn(move || {
        // Another thread that picks this up has something of its own to get back to.
        if rayon::current_thread_index() != asker || LOOKING.replace(true) {
            return;
        }
        let mut last_worked = Instant::now();
        while last_worked.elapsed() < PATIENCE {
            if rayon::yield_now() == Some(Yield::Executed) {
                last_worked = Instant::now();
            } else {
                std::thread::yield_now();
            }
        }
        LOOKING.set(false);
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
            for (length, bite) in [(0, 1), (1, 1), (7, 1), (7, 3), (1000, 1), (1000, 64)] {
                let mut sums = vec![0; length];
                pool.install(|| {
                    let items = sums.par_iter_mut().enumerate().with_min_len(bite);
                    items.spread(|(index, sum)| *sum += index + 1);
                });
                assert_eq!(sums, Vec::from_iter(1..=length));
            }
        }
    }

    #[test]
    #[should_panic(expected = "the last item")]
    fn a_panic_on_any_thread_reaches_the_caller() {
        let pool = ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        pool.install(|| {
            (0..8).into_par_iter().spread(|item| {
                std::thread::sleep(Duration::from_millis(1));
                assert!(item < 7, "the last item");
            })
        });
    }
}
