//! The check of the locked-memory limit.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::finding::Finding;
use crate::netdev::read;
use crate::units;

/// The customary default is 8 MiB or less, which a few message buffers use up.
const ENOUGH_LOCKED_MEMORY: u64 = 64 << 20;

pub fn locked_memory() -> Finding {
    let limit = getrlimit(Resource::Memlock);
    // In a user namespace the capability shows, but the kernel does not honour it for pinning.
    let exempt = capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK))
        && read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    let bytes = match limit.current {
        None => return Finding::good("locked memory is unlimited"),
        Some(_) if exempt => return Finding::good("the locked-memory limit does not bind this user"),
        Some(bytes) => bytes,
    };
    if bytes >= ENOUGH_LOCKED_MEMORY {
        return Finding::good(format!("up to {} of memory can be registered", units::size(bytes)));
    }
    let fault = Finding::fault(format!("locked-memory limit too low: only {} can be registered", units::size(bytes)));
    match limit.maximum {
        None => fault.with_remedy("ulimit -l unlimited"),
        Some(most) if most >= ENOUGH_LOCKED_MEMORY => fault.with_remedy(format!("ulimit -l {}", most >> 10)),
        Some(_) => fault
            .with_remedy("sudo prlimit --memlock=unlimited --pid $$")
            .with_remedy(
                "echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf    # for later logins",
            )
            .with_remedy("# For a service: LimitMEMLOCK=infinity. For a container: docker run --ulimit memlock=-1"),
    }
}
