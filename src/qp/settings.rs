//! A queue pair's settings, which attributes each transport has, and how times are encoded for the device.

use std::time::Duration;

use crate::device::Mtu;
use crate::memory::Access;
use crate::sys::*;

/// What a [`QpBuilder`](crate::QpBuilder) collects, and its queue pair keeps for connecting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) send_depth: u32,
    pub(crate) recv_depth: u32,
    pub(crate) max_send_sge: u32,
    pub(crate) max_recv_sge: u32,
    /// Always present once the queue pair exists.
    pub(crate) max_inline: Option<u32>,
    pub(crate) signal_all: bool,
    pub(crate) port: u8,
    pub(crate) pkey_index: u16,
    pub(crate) gid_index: Option<u8>,
    pub(crate) mtu: Mtu,
    pub(crate) read_depth: u8,
    pub(crate) access: Access,
    pub(crate) ack_timeout: Duration,
    pub(crate) retries: u8,
    pub(crate) rnr_delay: Duration,
    pub(crate) rnr_retries: u8,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) qkey: u32,
}

/// The attributes that a transport has at all.
pub(crate) fn attributes_of(kind: u32) -> u32 {
    const COMMON: u32 = IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_SQ_PSN;
    match kind {
        IBV_QPT_UD | IBV_QPT_DRIVER => COMMON | IBV_QP_QKEY,
        IBV_QPT_UC => COMMON | IBV_QP_ACCESS_FLAGS | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
        IBV_QPT_XRC_SEND => !(IBV_QP_QKEY | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
        IBV_QPT_XRC_RECV => !(IBV_QP_QKEY | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY),
        IBV_QPT_RAW_PACKET => IBV_QP_PORT,
        _ => !IBV_QP_QKEY,
    }
}

/// The time that an acknowledgement timeout's code stands for; 0 is forever.
pub(crate) fn ack_timeout(code: u8) -> Duration {
    if code == 0 { Duration::MAX } else { Duration::from_nanos(4096 << code.min(31)) }
}

/// The code of the shortest acknowledgement timeout that is at least `time`.
pub(crate) fn ack_timeout_code(time: Duration) -> u8 {
    (1..=31).find(|&code| ack_timeout(code) >= time).unwrap_or(0)
}

/// The time that a receiver-not-ready code stands for. They grow by turns by a half and a third, and 0 is the longest.
pub(crate) fn rnr_delay(code: u8) -> Duration {
    let step = if code == 0 { 32 } else { code.min(31) };
    let micros = if step == 1 { 10 } else { [10, 15][usize::from(step % 2)] << (step / 2) };
    Duration::from_micros(micros)
}

/// The code of the shortest receiver-not-ready delay that is at least `time`, or of the longest.
pub(crate) fn rnr_delay_code(time: Duration) -> u8 {
    (1..=31).find(|&code| rnr_delay(code) >= time).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_match_the_tables_of_the_specification() {
        for (code, micros) in [(1, 10), (2, 20), (3, 30), (5, 60), (12, 640), (31, 491_520), (0, 655_360)] {
            assert_eq!(rnr_delay(code), Duration::from_micros(micros));
            assert_eq!(rnr_delay_code(Duration::from_micros(micros)), code);
        }
        assert_eq!(ack_timeout_code(Duration::from_millis(67)), 14);
        assert_eq!(ack_timeout_code(Duration::ZERO), 1);
        assert_eq!(ack_timeout_code(Duration::MAX), 0);
    }
}
