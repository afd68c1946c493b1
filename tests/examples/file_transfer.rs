use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use rdma_verbs::Connection;
use tempfile::TempDir;

use crate::programs::*;
use crate::support::{Child, Finished, TestDevice, example, run};

/// A running server, whose directory is `inbox` in a folder that also holds the files to send.
struct Site {
    server: Child,
    address: SocketAddr,
    inbox: PathBuf,
    folder: TempDir,
}

impl Site {
    fn new(device: &TestDevice) -> Self {
        let folder = TempDir::new().unwrap();
        let inbox = folder.path().join("inbox");
        fs::create_dir(&inbox).unwrap();
        let (server, address) = serve("file_transfer", device, &[inbox.as_ref()]);
        Self { server, address, inbox, folder }
    }

    fn sender(&self, name: &str, contents: &[u8]) -> Command {
        let path = self.folder.path().join(name);
        fs::write(&path, contents).unwrap();
        command("file_transfer", "send", self.address, &[path])
    }

    fn send(&self, name: &str, contents: &[u8]) -> Finished {
        run(&mut self.sender(name, contents), LIMIT)
    }

    /// Offers a file as the example would, and returns the answer too.
    fn offer(&self, name: &[u8], size: u64) -> (Connection, String) {
        let connection = connect(self.address);
        connection.send(&[&size.to_be_bytes(), name].concat()).unwrap();
        let answer = answer(&connection);
        (connection, answer)
    }

    fn accepted(&self, name: &str, size: u64) -> Connection {
        let (connection, answer) = self.offer(name.as_bytes(), size);
        assert_eq!(answer, "");
        connection
    }

    /// Starts to send a file too large to finish, and waits until some of it has been written.
    fn endless_sender(&self) -> Child {
        let path = self.folder.path().join("large");
        fs::File::create(&path).unwrap().set_len(1 << 30).unwrap();
        let mut sender = Child::spawn(&mut command("file_transfer", "send", self.address, &[path]));
        let has_bytes = |name: &String| fs::metadata(self.inbox.join(name)).unwrap().len() > 0;
        sender.wait_until("its first bytes", LIMIT, |_| names(&self.inbox).iter().any(has_bytes));
        sender
    }
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn finish(sender: &Connection, contents: &[u8]) -> String {
    sender.send(contents).unwrap();
    // A server that refuses the contents may have closed already.
    let _ = sender.shutdown();
    answer(sender)
}

#[test]
fn files_arrive_whole_while_another_sender_stalls() {
    on_each_device(|device| {
        let site = Site::new(device);
        let stalled = site.accepted("stalled", 4);
        let (large, long_name) = (noise(3_000_001), "é ".repeat(85));
        site.send(&long_name, b"").success();
        let shown = on_a_terminal(&site.sender("large", &large));
        assert!(shown.contains('█') && shown.contains("2.86 MiB/2.86 MiB"), "no full bar in {shown:?}");
        assert_eq!(finish(&stalled, b"late"), "");

        assert_eq!(names(&site.inbox), ["large", "stalled", &long_name]);
        assert!(fs::read(site.inbox.join("large")).unwrap() == large);
        assert_eq!(fs::read(site.inbox.join("stalled")).unwrap(), b"late");
        assert_eq!(fs::read(site.inbox.join(long_name)).unwrap(), b"");
    });
}

#[test]
fn a_name_cannot_leave_the_directory() {
    on_each_device(|device| {
        let site = Site::new(device);
        let outside = site.folder.path().join("outside");
        symlink(&outside, site.inbox.join("link")).unwrap();
        symlink(site.folder.path(), site.inbox.join("up")).unwrap();
        let cases: [(&[u8], &str); 11] = [
            (b"../outside", "slash"),
            (outside.as_os_str().as_encoded_bytes(), "slash"),
            (b"up/outside", "slash"),
            (b"link", "exists already"),
            (b"..", "dot"),
            (b".profile", "dot"),
            (b"", "1 to 255 bytes, not 0"),
            (&[b'a'; 256], "1 to 255 bytes, not 256"),
            (b"a\0b", "control"),
            (b"a\x1b[2J", "control"),
            (b"a\xff", "UTF-8"),
        ];
        for (name, reason) in cases {
            let (_, answer) = site.offer(name, 0);
            assert!(answer.contains(reason), "{}: {answer:?}", name.escape_ascii());
        }
        assert_eq!(names(site.folder.path()), ["inbox"]);
        assert_eq!(names(&site.inbox), ["link", "up"]);
        assert!(!site.server.stderr().contains(['\x1b', '\0']));
    });
}

#[test]
fn no_file_is_replaced() {
    on_each_device(|device| {
        let site = Site::new(device);
        let (first, second) = (site.accepted("name", 3), site.accepted("name", 3));
        assert_eq!(finish(&first, b"one"), "");
        assert!(finish(&second, b"two").contains("File exists"));
        assert_fails(site.send("name", b"three"), "the server refused: \"name\" exists already");
        assert_eq!(names(&site.inbox), ["name"]);
        assert_eq!(fs::read(site.inbox.join("name")).unwrap(), b"one");
    });
}

#[test]
fn a_broken_transfer_leaves_no_file_that_looks_whole() {
    on_each_device(|device| {
        let mut site = Site::new(device);
        site.endless_sender().signal(libc::SIGKILL);
        site.server.wait_for_output("kept nothing", LIMIT);
        assert_eq!(finish(&site.accepted("short", 5), b"four"), "only 4 of 5 bytes came");
        assert_eq!(finish(&site.accepted("long", 3), b"four"), "more came than the 3 bytes offered");
        assert!(site.offer(b"vast", u64::MAX).1.contains("no room"));
        assert!(finish(&connect(site.address), b"7 bytes").contains("too short"));
        assert_eq!(names(&site.inbox), [""; 0]);

        let sender = site.endless_sender();
        site.server.signal(libc::SIGKILL);
        assert_eq!(assert_fails(sender.wait(LIMIT), &site.address.to_string()).stdout, "");
        let left = names(&site.inbox);
        assert!(matches!(&left[..], [name] if name.starts_with('.') && name.ends_with(".partial")), "{left:?}");
    });
}

#[test]
fn a_server_that_gives_up_is_quoted_as_text() {
    on_each_device(|device| {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 30).unwrap();
        let (sender, connection) = client_of_ours("file_transfer", device, "send", &[file.path().as_ref()]);
        assert_eq!(connection.recv().unwrap().unwrap()[..8], (1u64 << 30).to_be_bytes());
        connection.send(b"").unwrap();
        connection.recv().unwrap().unwrap();
        connection.send(b"disk\x1b[2Jfull").unwrap();
        drop(connection);
        assert_fails(sender.wait(LIMIT), "the server refused: disk?[2Jfull");
    });
}

#[test]
fn bad_arguments_are_named() {
    let address = crate::support::devices()[0].fresh_address();
    let attempt = |verb, path| run(&mut command("file_transfer", verb, address, &[path]), LIMIT);
    assert_fails(run(&mut example("file_transfer"), LIMIT), "usage:");
    assert_fails(attempt("serve", "/dev/null"), "is not a directory");
    assert_fails(attempt("send", "/dev/null"), "is not a file");
    assert_fails(attempt("send", "/dev/null/none"), "cannot read \"/dev/null/none\"");
}
