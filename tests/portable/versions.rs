//! What needs a newer rdma-core works if the installed one has it, and is `Unsupported` if not, whichever the build
//! had. `scripts/test --run-on` runs these on other versions.

use std::fs::File;

use rdma_verbs::{Access, CmId, Connection, Ece, ErrorKind, ForkSafety, GidType, Listener, RemoteSlice, Result};

use crate::assert_error;
use crate::support::pair::{node, pattern};
use crate::support::{devices, other_rdma_core, rdma_core_has};

#[track_caller]
fn needs<T>(function: &str, result: Result<T>) {
    if rdma_core_has(function) {
        assert!(result.err().is_none_or(|error| !error.to_string().contains("rdma-core")));
    } else {
        assert_error(result, ErrorKind::Unsupported, &["installed rdma-core lacks", function]);
    }
}

#[test]
fn a_function_that_the_installed_version_lacks_is_unsupported() {
    let ece = Ece { vendor_id: 0x15b3, options: 0 };
    for device in devices() {
        let context = device.open();
        let (pd, node) = (context.alloc_pd().unwrap(), node(&context, |qp| qp));
        needs("ibv_reg_dmabuf_mr", pd.register_dmabuf(File::open("/dev/null").unwrap(), 0, 4096, Access::empty()));
        needs("ibv_query_ece", node.qp.ece());
        needs("ibv_set_ece", node.qp.set_ece(ece));
        needs("rdma_set_local_ece", CmId::listening(device.fresh_address()).unwrap().set_local_ece(ece));
        assert!(context.port(1).unwrap().megabits_per_second.is_some());
    }
}

#[test]
fn every_version_carries_a_message_a_write_and_a_read() {
    for device in devices() {
        let (address, bytes, mut copy) = (device.fresh_address(), pattern(5000, 1), vec![0; 5000]);
        let listener = Listener::bind(address).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let client = listener.accept().unwrap();
                let memory = client.pd().alloc_shared(5000, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
                client.send(&memory.remote().to_bytes()).unwrap();
                assert!(client.recv().unwrap().is_none());
            });
            let server = Connection::connect(address).unwrap();
            let memory = RemoteSlice::from_bytes(&server.recv().unwrap().unwrap()).unwrap();
            server.write(&bytes, memory).unwrap();
            server.read(&mut copy, memory).unwrap();
        });
        assert_eq!(copy, bytes);
    }
    if let Some(folder) = other_rdma_core() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        for line in
            maps.lines().filter(|line| ["/libibverbs", "/librdmacm", "/libmlx5"].iter().any(|name| line.contains(name)))
        {
            assert!(line.contains(folder.to_str().unwrap()), "{line} is not of {folder:?}");
        }
    }
}

#[test]
fn every_version_gives_the_same_gids() {
    let [infiniband, roce] = [0, 1].map(|number| devices()[number].open().gids(1).unwrap());
    assert!(infiniband.len() == 1 && infiniband[0].kind == GidType::INFINIBAND && infiniband[0].interface.is_none());
    let kinds: Vec<_> = roce.iter().map(|entry| (entry.index, entry.kind)).collect();
    assert_eq!(kinds, Vec::from_iter((0..6).zip([GidType::ROCE_V1, GidType::ROCE_V2].into_iter().cycle())));
    let chosen = devices()[1].open().default_gid(1).unwrap();
    assert_eq!(
        (chosen.gid.ip(), chosen.kind, chosen.interface),
        (devices()[1].ip, GidType::ROCE_V2, Some("lo".into()))
    );
}

#[test]
fn every_version_reports_fork_safety_that_the_environment_asked_for() {
    if std::env::var_os("RDMAV_FORK_SAFE").is_some() {
        devices();
        return assert_ne!(ForkSafety::current(), ForkSafety::DISABLED);
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args([std::thread::current().name().unwrap(), "--exact"]).env("RDMAV_FORK_SAFE", "1");
    crate::support::run(&mut again, crate::support::pair::PATIENCE).success();
}
