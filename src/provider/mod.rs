//! What each provider can do and gets wrong.

pub(crate) mod quirks;

pub(crate) use quirks::Provider;
pub(crate) use quirks::Quirks;
