//! What a transfer and a lease have in common: the peer's thread has their pages, and hands them back once.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::shared::{Command, Ending, Shared};
use super::wire::MAX_MESSAGE;
use crate::error::{Error, Refused, Result, error};
use crate::memory::pool::{InFlight, Kind, Pages};

/// Makes the command that ends the work early, from its ending, its number and the error to end it with.
type Stop<T> = fn(&Arc<Ending<T>>, u64, Error) -> Command;

type Outcome<K, T> = Result<(Pages<K>, T), Refused<Pages<K>>>;

pub(super) struct Pending<T> {
    pub(super) shared: Arc<Shared>,
    ending: Arc<Ending<T>>,
    pub(super) number: u64,
    stop: Stop<T>,
    is_taken: bool,
}

impl<T> Pending<T> {
    pub(super) fn new(shared: Arc<Shared>, ending: Arc<Ending<T>>, number: u64, stop: Stop<T>) -> Self {
        Self { shared, ending, number, stop, is_taken: false }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_taken || self.shared.local.is_inherited() || self.ending.with(|ending| ending.is_some())
    }

    pub(super) fn stop(&self, error: Error) {
        if !self.is_finished() {
            self.shared.tell((self.stop)(&self.ending, self.number, error));
        }
    }

    pub(super) fn wait<K: Kind>(&mut self, timeout: Option<Duration>, what: &str) -> Outcome<K, T> {
        self.check_available()?;
        let ended = self.ending.wait(timeout, Option::take).or_else(|| {
            self.stop(error!(TimedOut, "{what} did not finish within {:?}", timeout.unwrap_or_default()));
            self.ending.wait(None, Option::take)
        });
        self.conclude(ended.expect("a wait with no limit gives something"))
    }

    pub(super) fn poll<K: Kind>(&mut self, task: &Context<'_>) -> Poll<Outcome<K, T>> {
        self.check_available()?;
        self.ending.poll(0, task, Option::take).map(|ended| self.conclude(ended))
    }

    fn check_available<K: Kind>(&self) -> Result<(), Refused<Pages<K>>> {
        let error = match (self.is_taken, self.shared.local.is_inherited()) {
            (true, _) => error!(InvalidInput, "the pages have been handed back already"),
            (_, true) => error!(InvalidInput, "a forked child cannot wait for its parent's pages"),
            _ => return Ok(()),
        };
        Err(Refused { error, value: Pages::default() })
    }

    fn conclude<K: Kind>(&mut self, (pages, result): (Option<InFlight>, Result<T>)) -> Outcome<K, T> {
        self.is_taken = true;
        // This is where the ledger has the last word: it holds the pages for as long as a request may use them.
        let Ok(pages) = pages.map_or(Ok(Pages::default()), InFlight::into_pages) else {
            let error =
                error!(DeviceFailed, "the pages are leaked, since a queue pair that has them cannot be destroyed");
            return Err(Refused { error, value: Pages::default() });
        };
        match result {
            Ok(value) => Ok((pages, value)),
            Err(error) => Err(Refused { error, value: pages }),
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if !self.is_taken {
            self.stop(error!(Cancelled, "it was dropped before it had finished"));
        }
    }
}

/// Hands back pages that no queue pair has had.
pub(super) fn refuse<K: Kind>((error, pages): (Error, InFlight)) -> Refused<Pages<K>> {
    Refused { error, value: pages.into_pages().unwrap_or_default() }
}

pub(super) fn check_message(message: &[u8]) -> Result<()> {
    match message.len() {
        ..=MAX_MESSAGE => Ok(()),
        len => {
            Err(error!(MessageTooLarge, "a message cannot have {len} bytes: the most is {MAX_MESSAGE}, so use pages"))
        }
    }
}
