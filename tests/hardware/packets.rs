//! Raw packet queue pairs, and flow steering.

use std::net::Ipv6Addr;

use rdma_verbs::{ErrorKind, FlowRule, Qp, QpState, RawPacket, sys};

use crate::assert_error;
use crate::card::{Card, drain};
use crate::support::pair::{buf, pattern};

fn raw_qp(card: &Card) -> Qp<RawPacket> {
    let cq = card.cq();
    card.pd().qp().raw_packet().build(&cq, &cq).unwrap()
}

/// The last flow's attributes, and the type and remaining bytes of each part, found as libibverbs finds them.
fn last_flow(card: &Card) -> (sys::ibv_flow_attr, Vec<(u32, Vec<u8>)>) {
    let bytes = card.state().flow.clone();
    // SAFETY: the bytes begin with the attributes, which are plain numbers.
    let attr = unsafe { bytes.as_ptr().cast::<sys::ibv_flow_attr>().read_unaligned() };
    let (mut rest, mut parts) = (&bytes[size_of_val(&attr)..], Vec::new());
    while let &[a, b, c, d, e, f, ..] = rest {
        let (part, after) = rest.split_at(u16::from_ne_bytes([e, f]).into());
        parts.push((u32::from_ne_bytes([a, b, c, d]), part[6..].to_vec()));
        rest = after;
    }
    assert_eq!(parts.len(), attr.num_of_specs.into());
    (attr, parts)
}

#[test]
fn a_raw_queue_pair_is_ready_at_once_and_carries_whole_frames() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let mut qp = pd.qp().raw_packet().strip_vlan().build(&cq, &cq).unwrap();
    let steps = ["modify_qp state=1 mask=0x21", "modify_qp state=2 mask=0x1", "modify_qp state=3 mask=0x1"];
    assert_eq!(card.calls(""), [&["create_qp type=8 in=pd receives=16 flags=0x200"], &steps[..]].concat());
    qp.reset().unwrap();
    assert_eq!(qp.query().unwrap().state, QpState::READY_TO_SEND);

    qp.send(buf(&pd, &pattern(60, 1)), 0).unwrap();
    qp.recv(buf(&pd, &[0; 1514]), 1).unwrap();
    let (send, recv) = (card.posted(), card.posted());
    assert_eq!((send.wr.opcode, send.sges[0].1, recv.sges.len()), (sys::IBV_WR_SEND, 60, 1));
    card.play(&cq, [recv.filled(&pattern(64, 2))]);
    assert_eq!(drain(&mut cq).remove(0).into_bufs().next().unwrap()[..], pattern(64, 2));
}

#[test]
fn a_raw_queue_pair_needs_ethernet_and_a_capability() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    pd.max_inline().unwrap();
    card.refuse("create_qp", libc::EPERM);
    assert_error(pd.qp().raw_packet().build(&cq, &cq), ErrorKind::PermissionDenied, &["CAP_NET_RAW"]);
    card.state().link_layer = sys::IBV_LINK_LAYER_INFINIBAND as u8;
    assert_error(pd.qp().raw_packet().build(&cq, &cq), ErrorKind::Unsupported, &["Ethernet", "card0"]);
}

#[test]
fn a_rule_is_encoded_in_network_order_with_masks() {
    let card = Card::new();
    let rule = FlowRule::new().destination_mac([2, 0, 0, 0, 0, 9]).ether_type(0x0800).vlan(0x123);
    let rule = rule.source_ip([198, 51, 100, 77].into(), 20).udp(None, Some(0x12b5)).vxlan(0xab_cdef);
    drop(raw_qp(&card).steer(&rule.tag(7).priority(3).pass_on()).unwrap());
    let (attr, parts) = last_flow(&card);
    assert_eq!((attr.type_, attr.priority, attr.port, attr.flags), (0, 3, 1, sys::IBV_FLOW_ATTR_FLAGS_DONT_TRAP));
    let ethernet = [&[2, 0, 0, 0, 0, 9][..], &[0; 6], &[8, 0, 1, 0x23], &[255; 6], &[0; 6], &[255, 255, 15, 255, 0, 0]];
    let expected = [
        (sys::IBV_FLOW_SPEC_ETH, ethernet.concat()),
        (sys::IBV_FLOW_SPEC_IPV4, vec![0, 0, 198, 51, 96, 0, 0, 0, 0, 0, 255, 255, 240, 0, 0, 0, 0, 0]),
        (sys::IBV_FLOW_SPEC_UDP, vec![0x12, 0xb5, 0, 0, 255, 255, 0, 0, 0, 0]),
        (sys::IBV_FLOW_SPEC_VXLAN_TUNNEL, vec![0, 0, 0, 0xab, 0xcd, 0xef, 0, 255, 255, 255]),
        (sys::IBV_FLOW_SPEC_ACTION_TAG, [&[0, 0][..], &7u32.to_ne_bytes()].concat()),
    ];
    assert_eq!(parts, expected);
}

#[test]
fn the_longest_rule_fits_and_has_no_stray_padding() {
    let card = Card::new();
    let (ip, counters) = ("2001:db8::1".parse::<Ipv6Addr>().unwrap(), card.context.flow_counters().unwrap());
    let rule = FlowRule::new().destination_ip(ip.into(), 128).source_ip(ip.into(), 0).tcp(Some(80), None).vxlan(1);
    drop(raw_qp(&card).steer(&rule.count(&counters).discard()).unwrap());
    let parts = last_flow(&card).1;
    assert_eq!(parts.iter().map(|part| part.0).collect::<Vec<_>>(), [0x1003, 0x20, 0x31, 0x40, 0x50, 0x1001]);
    assert_eq!(parts[2].1, [&[0; 18][..], &ip.octets(), &[0; 24], &[255; 16], &[0; 8]].concat());
    assert_eq!(parts[3].1, [0, 0, 0, 80, 0, 0, 255, 255, 0, 0]);
}

#[test]
fn default_rules_have_no_parts_and_contradictions_are_refused() {
    let card = Card::new();
    let qp = raw_qp(&card);
    for (rule, kind) in [(FlowRule::unmatched(), 1), (FlowRule::unmatched_multicast(), 2), (FlowRule::sniffer(), 3)] {
        drop(qp.steer(&rule).unwrap());
        assert_eq!((last_flow(&card).0.type_, last_flow(&card).1.len()), (kind, 0));
    }
    let from = |prefix| FlowRule::new().source_ip([192, 0, 2, 1].into(), prefix);
    for (rule, text) in [
        (from(33), "cannot be 33"),
        (from(32).destination_ip(Ipv6Addr::LOCALHOST.into(), 1), "different IP versions"),
        (FlowRule::new().vlan(4096), "4095"),
        (FlowRule::new().vxlan(1 << 24), "24 bits"),
        (FlowRule::new().tag(1).discard(), "discarded"),
        (FlowRule::sniffer().vlan(1), "FlowRule::new"),
    ] {
        assert_error(qp.steer(&rule), ErrorKind::InvalidInput, &[text]);
    }
}

#[test]
fn a_flow_keeps_its_queue_pair_and_counters() {
    let (card, other) = (Card::new(), Card::new());
    let counters = card.context.flow_counters().unwrap();
    assert_eq!(card.calls(""), ["attach_counters what=0 index=0 flow=0", "attach_counters what=1 index=1 flow=0"]);
    let rule = FlowRule::new().count(&counters);
    assert_error(raw_qp(&other).steer(&rule), ErrorKind::InvalidInput, &["another Context"]);
    let flow = raw_qp(&card).steer(&rule).unwrap();
    let count = counters.read().unwrap();
    assert_eq!((count.packets, count.bytes), (3, 4500));
    drop((rule, counters));
    assert_eq!(card.live(), ["counters", "cq", "flow", "pd", "qp"]);
    card.refuse("destroy_flow", libc::EBUSY);
    drop(flow);
    card.assert_leaked(&["counters", "cq", "flow", "pd", "qp"]);
}
