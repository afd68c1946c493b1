//! Noticing a `fork`. The child inherits copies of handles, but their kernel objects and queue memory are the parent's.
//!
//! The fast paths cannot afford to ask which process they are in. So a handler disables them as the child starts, and
//! the slow paths that run instead refuse the call.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use super::sync::{lock, tick};
use crate::sys::os;

type Actions = BTreeMap<u64, Box<dyn Fn() + Send>>;

static FORKS: AtomicU16 = AtomicU16::new(0);
static ACTIONS: Mutex<Actions> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The lock on `ACTIONS`, which the forking thread holds through the fork.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Actions>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(lock(&ACTIONS))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Some(actions) = HELD.take().map(ManuallyDrop::into_inner) {
        actions.values().for_each(|action| action());
    }
}

/// A number that a forked child does not share with its parent. Reading it takes no system call.
#[inline]
pub(crate) fn generation() -> u16 {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| os::at_fork(before_fork, in_parent, in_child));
    FORKS.load(Ordering::Relaxed)
}

/// An action that runs in every child that is forked while this value lives.
pub(crate) struct InChild(u64);

impl InChild {
    /// `action` may do no more than store to atomics, since the child may have been one thread of many.
    pub(crate) fn new(action: impl Fn() + Send + 'static) -> Self {
        let (key, action) = (tick(), Box::new(action));
        generation();
        lock(&ACTIONS).insert(key, action);
        Self(key)
    }
}

impl Drop for InChild {
    fn drop(&mut self) {
        // Dropped after the lock, since dropping what it holds can run the user's code.
        let _action = lock(&ACTIONS).remove(&self.0);
    }
}
