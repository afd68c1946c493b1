//! Running a test on the direct path, as `scripts/test --direct` does.

use std::io::{ErrorKind, Write};
use std::sync::Once;

use rdma_verbs::{Context, CqBuilder};

/// Whether this run is of the direct path. If it is, a test that meets a refusal of that path ends at once, and
/// does not wait for its other threads. `scripts/test` knows it by the message, and reports it as not served.
pub fn direct() -> bool {
    static HOOK: Once = Once::new();
    let direct = std::env::var_os("RDMA_VERBS_DIRECT").is_some();
    HOOK.call_once(|| {
        // This tells `scripts/test` that the direct path would make a difference. A parent process may have done so.
        let removed = std::env::var_os("RDMA_VERBS_PATH_MARK").map_or(Ok(()), std::fs::remove_file);
        assert!(removed.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::NotFound), "{removed:?}");
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if direct && panic.to_string().contains("the direct path does not serve") {
                // Past the test harness, which would keep the text.
                std::io::stderr().write_all(format!("{panic}\n").as_bytes()).unwrap();
                std::process::exit(1);
            }
            usual(panic);
        }));
    });
    direct
}

pub trait OnPath {
    /// [`Context::cq`], on the path that this run is of.
    fn test_cq(&self, depth: u32) -> CqBuilder;
}

impl OnPath for Context {
    fn test_cq(&self, depth: u32) -> CqBuilder {
        if direct() { self.cq(depth).direct() } else { self.cq(depth) }
    }
}
