//! How a check ended.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Failed,
    /// The device lacks what it checks.
    Unsupported,
    /// Its time ran out, with no fault until then.
    Unfinished,
    /// Earlier checks on its route have timed out.
    NotRun,
}
