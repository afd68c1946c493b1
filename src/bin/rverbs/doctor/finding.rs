//! The result of one check, whether the library's or one of rverbs' own.

use rdma_verbs::device;

/// What one check found.
pub struct Finding {
    pub good: bool,
    pub text: String,
    /// Lines for a shell.
    pub remedy: Vec<String>,
}

impl Finding {
    pub fn good(text: impl Into<String>) -> Self {
        Self { good: true, text: text.into(), remedy: Vec::new() }
    }

    pub fn fault(text: impl Into<String>) -> Self {
        Self { good: false, ..Self::good(text) }
    }

    pub fn with_remedy(mut self, line: impl Into<String>) -> Self {
        self.remedy.push(line.into());
        self
    }
}

impl From<&device::Finding> for Finding {
    fn from(found: &device::Finding) -> Self {
        Self { good: !found.is_fault, text: found.text.clone(), remedy: found.remedy.clone() }
    }
}
