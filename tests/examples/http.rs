use std::fs;
use std::io::{BufRead, BufReader, Read, Write};

use crate::programs::*;
use crate::support::run;

const NO_WORDS: &[&std::ffi::OsStr] = &[];

#[test]
fn hyper_talks_to_hyper() {
    on_each_device(|device| {
        let (server, address) = serve("http", device, NO_WORDS);
        let _silent = connect(address);
        let get = |path| run(&mut command("http", "get", address, &[path]), LIMIT);
        assert_eq!(get("/").success().stdout, "Hello over RDMA\n");
        assert_fails(get("/none"), "404 Not Found");

        // More than all buffers on the way hold, so it must flow in both directions at once.
        let text = String::from_utf8(noise(2_000_003).iter().map(|byte| byte & 0x7f).collect()).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut post = command("http", "post", address, &["/echo".as_ref(), file.path()]);
        fs::write(&file, &text).unwrap();
        assert!(run(&mut post, LIMIT).success().stdout == text);
        fs::write(&file, "a\x1b[2Jb").unwrap();
        assert_eq!(on_a_terminal(&post), "a?[2Jb");
        assert_eq!(server.stderr(), "");
    });
}

#[test]
fn the_server_speaks_plain_http_on_one_stream() {
    on_each_device(|device| {
        let (_server, address) = serve("http", device, NO_WORDS);
        let (mut stream, body) = (connect(address).into_stream(), noise(10_000));
        let post = b"POST /echo HTTP/1.1\r\nhost: a\r\ncontent-length: 10000\r\n\r\n";
        stream.write_all(&[post, &body[..], b"GET / HTTP/1.1\r\nhost: a\r\n\r\nnonsense\r\n\r\n"].concat()).unwrap();

        let mut stream = BufReader::new(stream);
        for (status, body) in [("200 OK", &body[..]), ("200 OK", b"Hello over RDMA\n"), ("400 Bad Request", b"")] {
            let head: Vec<_> = (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            assert_eq!(head[0], format!("HTTP/1.1 {status}"));
            assert!(head.contains(&format!("content-length: {}", body.len())), "{head:?}");
            let mut arrived = vec![0; body.len()];
            stream.read_exact(&mut arrived).unwrap();
            assert!(arrived == body);
        }
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn the_client_reports_a_body_that_is_cut_short() {
    on_each_device(|device| {
        let (client, connection) = client_of_ours("http", device, "get", &["/page".as_ref()]);
        let mut stream = connection.into_stream();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        assert_eq!(lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>()[0], "GET /page HTTP/1.1");
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf").unwrap();
        drop(stream);
        assert_fails(client.wait(LIMIT), "end of file before message length reached");
    });
}
