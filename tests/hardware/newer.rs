//! What the safe layer gains from a newer rdma-core.

use rdma_verbs::{DeviceEventKind, ErrorKind, Subject};

use crate::assert_error;
use crate::card::Card;

/// Asks the headers themselves, so that a build which overlooks something does not turn its test off.
fn headers_have(name: &str) -> bool {
    std::fs::read_to_string(concat!(env!("RDMA_VERBS_INCLUDE_DIR"), "/infiniband/verbs.h")).unwrap().contains(name)
}

#[test]
fn a_ports_rate_is_the_best_that_the_headers_can_tell() {
    let rate = |speeds| Card::with(|state| state.speeds = speeds).context.port(1).unwrap().megabits_per_second;
    assert_eq!([(0, None), (32, None), (32, Some(0))].map(rate), [None, Some(100_000), Some(100_000)]);
    assert_eq!(rate((256, None)), Some(if headers_have("active_speed_ex") { 800_000 } else { 400_000 }));
    assert_eq!(rate((32, Some(2000))), Some(if headers_have("ibv_query_port_speed") { 200_000 } else { 100_000 }));
}

#[test]
fn a_change_of_speed_is_an_event_of_the_device() {
    let card = Card::new();
    card.state().events.push_back(20);
    let event = card.context.events().unwrap().wait(std::time::Duration::ZERO).unwrap().unwrap();
    assert_eq!((event.kind, event.subject), (DeviceEventKind::SPEED_CHANGED, Subject::Device));
    assert_eq!(event.kind.to_string().contains("speed"), headers_have("IBV_EVENT_DEVICE_SPEED_CHANGE"));
}

#[test]
fn device_memory_is_exported_or_the_error_names_rdma_core() {
    let card = Card::new();
    let memory = card.context.alloc_device_memory(64).unwrap();
    if !headers_have("ibv_dm_export_dmabuf_fd") {
        return assert_error(memory.export_dmabuf(), ErrorKind::Unsupported, &["card0", "rdma-core", "newer"]);
    }
    let mut counter = [0; 8];
    rustix::io::read(memory.export_dmabuf().unwrap(), &mut counter).unwrap();
    assert_eq!(u64::from_ne_bytes(counter), 77);
    card.refuse("export_dm", libc::EOPNOTSUPP);
    assert_error(memory.export_dmabuf(), ErrorKind::Unsupported, &["card0", "export device memory"]);
}
