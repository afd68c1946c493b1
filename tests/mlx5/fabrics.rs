//! The model's cards, and what passes between them.

use std::net::IpAddr;
use std::time::Duration;

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::{TestDevice, devices, model};
use crate::{across, stays_quiet};

/// A lost flag would otherwise turn the tests of its feature off.
#[test]
fn there_is_a_card_of_each_link_type_with_every_modelled_feature() {
    let lacking = Features::SRQ_RESIZE | Features::DEVICE_MEMORY | Features::FLOW_STEERING | Features::RATE_LIMIT;
    let of_efa = Features::SCALABLE | Features::SCALABLE_READ | Features::SCALABLE_WRITE;
    let links = devices().into_iter().map(|device| {
        let context = device.open();
        assert_eq!(context.capabilities().features, Features::all() - lacking - of_efa);
        context.port(1).unwrap().link_layer
    });
    assert!(Device::list().unwrap().iter().map(Device::name).eq(model::DEVICES));
    assert_eq!(links.collect::<Vec<_>>(), [LinkLayer::INFINIBAND, LinkLayer::ETHERNET]);
}

#[test]
fn a_card_of_the_other_fabric_is_unreachable() {
    let [mut infiniband, roce] =
        [0, 1].map(|at| node(&devices()[at].open(), |qp| qp.ack_timeout(Duration::from_millis(1))));
    infiniband.qp.connect(&Endpoint::new(roce.qp.number(), 0, 9, None)).unwrap();
    infiniband.qp.send(b"x", 0).unwrap();
    fails(infiniband.next().status(), ErrorKind::Unreachable, &["did not answer"]);
}

#[test]
fn ports_with_mtus_of_4096_and_1024_both_use_1024() {
    model::alone(|| {
        for device in devices() {
            model::order(&format!("set {} mtu 1024", device.name));
            let [mut narrow, mut wide] = across(&device, |qp| qp);
            assert_both_use_the_lower_mtu(&mut wide, &mut narrow);
        }
    });
}

#[test]
fn a_group_reaches_its_members_on_both_cards_but_not_a_sender_that_blocks_its_own() {
    let group = IpAddr::from([233, 252, 0, 1]);
    let join = |device: &TestDevice, blocks: bool| {
        let id = CmId::new(PortSpace::UDP).unwrap();
        id.bind((device.ip, 0)).unwrap();
        let settings = |qp: QpBuilder| if blocks { qp.datagram().block_own_multicast() } else { qp.datagram() };
        let mut end = node(&id.context().unwrap(), settings);
        (0..2).for_each(|token| end.qp.recv(end.buf(&[0; 8]), token).unwrap());
        (id.join(&end.qp, group, Membership::Full, PATIENCE).unwrap(), end, id)
    };
    for device in devices() {
        let ((_, mut near, _id), (_, mut far, far_id)) =
            (join(&device, false), join(&model::neighbour(&device), false));
        let (peer, mut sender, _id) = join(&device, true);
        let to = sender.qp.destination(&sender.pd.create_ah(&peer.path).unwrap(), peer.qp_num, peer.qkey).unwrap();
        sender.qp.send_to(b"to all", &to, 0).unwrap();
        assert_eq!([bytes(&near.done()), bytes(&far.done())], [b"to all"; 2]);
        assert_eq!(sender.done().op(), Op::Send);
        stays_quiet(&mut sender.cq);

        far_id.leave(group).unwrap();
        sender.qp.send_to(b"to one", &to, 0).unwrap();
        assert_eq!(bytes(&near.done()), b"to one");
        stays_quiet(&mut far.cq);
    }
}
