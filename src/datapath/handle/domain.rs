//! The C thread domain and XRC domain.

use std::sync::{Arc, Mutex, Weak};

use crate::device::{Context, Owner};
use crate::error::Result;
use crate::memory::Pd;
use crate::sys;
use crate::util::lock;

/// A C thread domain. On mlx5 that is a doorbell register which the provider gives to no other queue pair.
pub(crate) type Doorbell = Owner<sys::ibv_td>;

/// The parent domain that joins a thread domain to a protection domain. No `Pd` has it, or any thread could make queue
/// pairs in it.
pub(crate) type ThreadDomainHandle = Owner<sys::ibv_pd, (Arc<Doorbell>, Pd)>;

pub(crate) type XrcdHandle = Owner<sys::ibv_xrcd>;

/// How many direct queue pairs of a context get a doorbell register each. The card has only so many for all processes.
const OWN_DOORBELLS: usize = 32;

/// The address of a context, and whether a doorbell is its shared one.
type Key = (usize, bool);

/// The doorbells of the direct path.
static DOORBELLS: Mutex<Vec<(Key, Weak<Doorbell>)>> = Mutex::new(Vec::new());

impl Doorbell {
    fn create(context: &Context) -> Result<Arc<Self>, i32> {
        // SAFETY: the context is open.
        unsafe {
            Self::new(sys::ibv_alloc_td(context.as_raw(), &mut Default::default()), sys::ibv_dealloc_td, (), context)
        }
        .map(Arc::new)
    }

    /// The one that the direct queue pairs of `context` share, or else a new one unless they have enough.
    pub(super) fn for_direct_path(context: &Context, shared: bool) -> Option<Arc<Self>> {
        let (key, mut all) = ((context.as_raw().addr(), shared), lock(&DOORBELLS));
        all.retain(|(_, doorbell)| doorbell.strong_count() > 0);
        let alike = || all.iter().filter(|(other, _)| *other == key);
        let existing = alike().filter(|_| shared).find_map(|(_, doorbell)| doorbell.upgrade());
        if existing.is_some() || alike().count() >= OWN_DOORBELLS {
            return existing;
        }
        Self::create(context).ok().inspect(|doorbell| all.push((key, Arc::downgrade(doorbell))))
    }
}

impl ThreadDomainHandle {
    pub(crate) fn create(pd: &Pd) -> Result<Self> {
        let context = pd.context();
        let doorbell = Doorbell::create(context)
            .map_err(|errno| context.failed(errno, "ibv_alloc_td", "allocate a thread domain"))?;
        Self::join(pd, doorbell)
            .map_err(|errno| context.failed(errno, "ibv_alloc_parent_domain", "allocate a parent domain"))
    }

    pub(super) fn join(pd: &Pd, doorbell: Arc<Doorbell>) -> Result<Self, i32> {
        let mut attr =
            sys::ibv_parent_domain_init_attr { pd: pd.as_raw(), td: doorbell.as_ptr(), ..Default::default() };
        // SAFETY: both domains are alive, and the result keeps them so.
        unsafe {
            let raw = sys::ibv_alloc_parent_domain(pd.context().as_raw(), &mut attr);
            Self::new(raw, sys::ibv_dealloc_pd, (doorbell, pd.clone()), pd.context())
        }
    }

    pub(crate) fn pd(&self) -> &Pd {
        &self.parent().1
    }
}

impl XrcdHandle {
    /// Opens the domain that the file `fd` names, or with -1 a new one.
    pub(crate) fn open(context: &Context, fd: i32) -> Result<Self, i32> {
        let comp_mask = sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attr = sys::ibv_xrcd_init_attr { comp_mask, fd, oflags: libc::O_CREAT };
        // SAFETY: the context is open.
        unsafe { Self::new(sys::ibv_open_xrcd(context.as_raw(), &mut attr), sys::ibv_close_xrcd, (), context) }
    }
}
