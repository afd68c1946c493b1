//! Asking the provider for a queue pair's capacities, and finding out which of them it has refused.
//!
//! Devices report no limit for inline data, and the real limit of a depth depends on the size of an entry. A provider
//! answers a request for too much with a bare `EINVAL`, or grants less and says so only in the attributes.

use super::builder::QpBuilder;
use crate::datapath::{Domain, Parents, QpHandle, QpSpec};
use crate::device::Features;
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::Pd;
use crate::request::Transport;
use crate::sys;

/// No device takes this much inline. Some providers' arithmetic overflows on far larger numbers.
const TOO_MUCH_INLINE: u32 = 4096;

impl Pd {
    /// The largest value for [`QpBuilder::max_inline`] on this device. A very deep send queue may allow less.
    ///
    /// Devices do not report this limit, so the first call finds it by creating queue pairs.
    ///
    /// # Errors
    /// If no queue pair can be created.
    pub fn max_inline(&self) -> Result<usize> {
        let (context, builder) = (self.context(), self.qp().send_depth(1).recv_depth(1));
        if let Some(&known) = context.max_inline_cache().get() {
            return Ok(known as usize);
        }
        let cq = context.cq(2).no_channel().create(None)?;
        let parents = &builder.parents(&[cq.clone(), cq], Domain::None);
        let most = if context.capabilities().has(Features::RELIABLE) {
            Negotiation { builder: &builder, parents }.most_inline(TOO_MUCH_INLINE)
        } else {
            Negotiation { builder: &builder.datagram(), parents }.most_inline(TOO_MUCH_INLINE)
        };
        let most = most.map_err(|errno| context.failed(errno, "ibv_create_qp", "create a queue pair"))?;
        Ok(*context.max_inline_cache().get_or_init(|| most) as usize)
    }
}

/// The largest value from `least` to before `fails` that `works`, given that `least` does.
fn bisect(mut least: u32, mut fails: u32, works: impl Fn(u32) -> bool) -> u32 {
    while fails.saturating_sub(least) > 1 {
        let middle = least + (fails - least) / 2;
        *(if works(middle) { &mut least } else { &mut fails }) = middle;
    }
    least
}

/// A queue pair to be created.
pub(super) struct Negotiation<'a, T: Transport> {
    pub(super) builder: &'a QpBuilder<T>,
    pub(super) parents: &'a Parents,
}

/// The capacities other than inline data, each with the builder's name for it.
type Capacity = (&'static str, fn(&mut sys::ibv_qp_cap) -> &mut u32);
const CAPACITIES: [Capacity; 4] = [
    ("max_send_sge", |cap| &mut cap.max_send_sge),
    ("max_recv_sge", |cap| &mut cap.max_recv_sge),
    ("send_depth", |cap| &mut cap.max_send_wr),
    ("recv_depth", |cap| &mut cap.max_recv_wr),
];

impl<T: Transport> Negotiation<'_, T> {
    /// The queue pair, and how many bytes it takes inline.
    pub(super) fn run(&self) -> Result<(QpHandle, u32)> {
        let asked = self.builder.settings.max_inline;
        let mut inline = asked.unwrap_or(self.builder.pd.context().quirks().default_inline);
        let mut created = self.create(inline);
        if created.as_ref().is_err_and(|&errno| errno == libc::EINVAL || (errno == libc::ENOMEM && asked.is_none()))
            && inline > 0
            && let Ok(most) = self.most_inline(inline)
        {
            (inline, created) = (most, self.create(most));
        }
        let (created, granted) = created.map_err(|errno| self.explain(errno))?;
        match asked {
            Some(asked) if asked > inline.min(granted) => {
                drop(created);
                let (name, depth) = (self.builder.pd.context().name(), self.builder.settings.send_depth);
                let most = self.most_inline(asked).unwrap_or(0);
                Err(error!(
                    InlineTooLarge,
                    "QpBuilder::max_inline cannot be {asked}: {name} allows {most} with a send_depth of {depth}"
                ))
            }
            _ => Ok((created, inline.min(granted))),
        }
    }

    /// The most inline data below `fails` that is granted, or the error for none at all.
    fn most_inline(&self, fails: u32) -> Result<u32, i32> {
        self.try_out(self.capacities(0))?;
        let works = |inline| self.try_out(self.capacities(inline)).is_ok_and(|granted| granted >= inline);
        Ok(bisect(0, fails.min(TOO_MUCH_INLINE), works))
    }

    /// Why the queue pair cannot be created, whatever its inline data.
    #[cold]
    fn explain(&self, errno: i32) -> Error {
        let QpBuilder { pd, settings, flags, srq, .. } = self.builder;
        let (name, transport) = (pd.context().name(), T::NAME);
        if (T::TYPE, errno) == (sys::IBV_QPT_RAW_PACKET, libc::EPERM) {
            let message = "a raw packet queue pair needs CAP_NET_RAW (`setcap cap_net_raw+ep PROGRAM`, or root)";
            return Error::explained(ErrorKind::PermissionDenied, errno, message.into());
        }
        if self.parents.cqs.iter().any(|cq| cq.is_spent()) {
            return error!(
                Unsupported,
                "cannot create a queue pair on this completion queue: another was dropped there with requests in flight, \
                 and before rdma-core 63 the provider of {name} would take their entries for the new one's (build a new \
                 completion queue, or upgrade rdma-core)"
            );
        }
        if errno == libc::EINVAL
            && let Some(message) = self.refused_capacity()
        {
            return Error::explained(ErrorKind::InvalidInput, errno, message);
        }
        if matches!(errno, libc::EOPNOTSUPP | libc::EINVAL) {
            let what = match (*flags, srq) {
                (0, None) => format!("{transport} queue pairs"),
                (0, Some(_)) => format!("{transport} queue pairs with an Srq"),
                _ if T::DATAGRAM => "QpBuilder::block_own_multicast".into(),
                _ => "QpBuilder::strip_vlan".into(),
            };
            return Error::explained(ErrorKind::Unsupported, errno, format!("{name} does not support {what}"));
        }
        let (send, recv) = (settings.send_depth, settings.recv_depth);
        let action = &format!("create a {transport} queue pair with depths {send} and {recv}");
        pd.context().failed(errno, "ibv_create_qp", action)
    }

    /// Raises the capacities from their least one by one, and describes the first that is refused. Finds none if not
    /// even the least queue pair can be created.
    fn refused_capacity(&self) -> Option<String> {
        let (mut asked, mut cap) = (self.capacities(0), self.capacities(0));
        for (setting, field) in CAPACITIES {
            *field(&mut cap) = (1 + self.hidden(setting)).min(*field(&mut asked));
        }
        self.try_out(cap).ok()?;
        for (setting, field) in CAPACITIES {
            let (least, wanted) = (*field(&mut cap), *field(&mut asked));
            let works = |value| {
                let mut trial = cap;
                *field(&mut trial) = value;
                self.try_out(trial).is_ok()
            };
            if least < wanted && !works(wanted) {
                let (name, hidden) = (self.builder.pd.context().name(), self.hidden(setting));
                let (wanted, most) = (wanted - hidden, bisect(least, wanted, works) - hidden);
                return Some(format!(
                    "QpBuilder::{setting} cannot be {wanted}: {name} allows {most} for such a queue pair"
                ));
            }
            *field(&mut cap) = wanted;
        }
        None
    }

    /// What the crate adds to a setting: a datagram's routing header takes a segment.
    fn hidden(&self, setting: &str) -> u32 {
        (T::DATAGRAM && setting == "max_recv_sge").into()
    }

    fn capacities(&self, inline: u32) -> sys::ibv_qp_cap {
        let (settings, own_receives) = (&self.builder.settings, u32::from(self.builder.has_receives()));
        // siw takes no depth of 0.
        sys::ibv_qp_cap {
            max_send_wr: settings.send_depth.max(1),
            max_recv_wr: own_receives * settings.recv_depth.max(1),
            max_send_sge: settings.max_send_sge,
            max_recv_sge: own_receives * (settings.max_recv_sge + u32::from(T::DATAGRAM)),
            max_inline_data: inline.min(TOO_MUCH_INLINE),
        }
    }

    fn create(&self, inline: u32) -> Result<(QpHandle, u32), i32> {
        self.create_with(self.capacities(inline))
    }

    /// Creates a queue pair and destroys it again. Returns the inline data that it was granted.
    fn try_out(&self, cap: sys::ibv_qp_cap) -> Result<u32, i32> {
        self.create_with(cap).map(|(_, inline)| inline)
    }

    /// The queue pair, and the inline data that it was granted. Less of anything else counts as a refusal.
    fn create_with(&self, mut cap: sys::ibv_qp_cap) -> Result<(QpHandle, u32), i32> {
        let spec = QpSpec { kind: T::TYPE, flags: self.builder.flags, cap };
        let (handle, mut granted) = QpHandle::create(self.parents, spec)?;
        if CAPACITIES.iter().any(|(_, field)| field(&mut granted) < field(&mut cap)) {
            return Err(libc::EINVAL);
        }
        Ok((handle, if self.parents.pd.context().quirks().ignores_inline { 0 } else { granted.max_inline_data }))
    }
}
