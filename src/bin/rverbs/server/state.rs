//! What a server's sessions share.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rdma_verbs::cm::CmId;

use super::quota::Quota;
use crate::args::ServerSettings;
use crate::output;

pub struct ServerState {
    pub settings: ServerSettings,
    pub memory: Quota,
    /// The tests that are waiting for their rdma_cm connections.
    tickets: Mutex<HashMap<u64, SyncSender<CmId>>>,
}

impl ServerState {
    pub fn new(settings: ServerSettings) -> Self {
        Self { memory: Quota::new(settings.max_memory), settings, tickets: Mutex::default() }
    }

    pub fn tickets(&self) -> MutexGuard<'_, HashMap<u64, SyncSender<CmId>>> {
        self.tickets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn log(&self, line: impl Display) {
        if !self.settings.quiet {
            output::note(line);
        }
    }
}
