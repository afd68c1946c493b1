//! A client that speaks the control protocol frame by frame, after docs/rverbs.md, and so can also get it wrong.

use std::io::{Read, Write};
use std::net::TcpStream;

use rdma_verbs::{CmId, Cq, Op, Qp};
use serde_json::json;

use super::*;

pub fn frame(message: &Value) -> Vec<u8> {
    let body = message.to_string();
    [&b"RVRB\0\x01"[..], &(body.len() as u16).to_be_bytes(), body.as_bytes()].concat()
}

pub fn read_frame(stream: &mut TcpStream) -> Option<Value> {
    let mut header = [0; 8];
    stream.read_exact(&mut header).ok()?;
    let mut body = vec![0; u16::from_be_bytes([header[6], header[7]]).into()];
    stream.read_exact(&mut body).ok()?;
    Some(serde_json::from_slice(&body).unwrap())
}

pub fn tcp_side(server: &Server) -> SocketAddr {
    SocketAddr::new(server.address.ip(), server.address.port() + 1)
}

/// A valid request for a test, but for `changes` to its settings.
pub fn setup(changes: Value) -> Value {
    let mut spec = json!({
        "test": "bw", "op": "write", "transport": "rc", "size": 4096, "segments": 1, "inline": false, "depth": 4,
        "batch": 1, "signal": 1, "qps": 1, "both": false, "sleep": true, "verify": false, "remote_spin": false,
    });
    spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json!({ "setup": { "spec": spec, "by_hand": null } })
}

fn post(qp: &mut Qp, bytes: &[u8]) -> rdma_verbs::Result<()> {
    let buf = qp.pd().register(bytes.to_vec()).unwrap().into_buf().unwrap();
    Ok(qp.send(buf, 0)?)
}

pub enum Peer {
    Tcp(TcpStream),
    RdmaCm { _id: CmId, queues: Box<(Qp, Cq)>, nudges: u32 },
}

impl Peer {
    pub fn tcp(server: &Server) -> Self {
        let stream = TcpStream::connect(tcp_side(server)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self::Tcp(stream)
    }

    pub fn rdma_cm(server: &Server) -> Self {
        Self::knock(server, b"RVRB\0\0\0\0\0\0\0\0").unwrap()
    }

    pub fn knock(server: &Server, greeting: &[u8]) -> rdma_verbs::Result<Self> {
        let id = CmId::resolved(server.address, PATIENCE)?;
        let pd = id.context()?.alloc_pd()?;
        let cq = pd.context().cq(32).build()?;
        let mut qp = pd.qp().build(&cq, &cq)?;
        pd.alloc(4 * 2048)?.into_bufs(2048)?.into_iter().try_for_each(|buf| qp.recv(buf, 0))?;
        id.connect(&qp, greeting, PATIENCE)?;
        Ok(Self::RdmaCm { _id: id, queues: Box::new((qp, cq)), nudges: 0 })
    }

    pub fn send(&mut self, bytes: &[u8]) {
        match self {
            Self::Tcp(stream) => stream.write_all(bytes).unwrap(),
            Self::RdmaCm { queues, nudges, .. } => {
                post(&mut queues.0, bytes).unwrap();
                *nudges = 5;
            }
        }
    }

    #[track_caller]
    pub fn recv(&mut self) -> Value {
        match self {
            Self::Tcp(stream) => read_frame(stream).expect("an answer"),
            Self::RdmaCm { queues, nudges, .. } => loop {
                let time = if *nudges > 0 { Duration::from_millis(3200 >> *nudges) } else { PATIENCE };
                let Some(done) = queues.1.wait(time).unwrap().next() else {
                    // siw can overlook a first message until a second comes. The server may be closing just now.
                    *nudges = nudges.checked_sub(1).expect("an answer");
                    let _ = post(&mut queues.0, &frame(&json!("alive")));
                    continue;
                };
                done.status().unwrap();
                if done.op() == Op::Recv {
                    return serde_json::from_slice(&done.into_bufs().next().unwrap()[8..]).unwrap();
                }
            },
        }
    }

    #[track_caller]
    pub fn ask(&mut self, message: &Value) -> Value {
        self.send(&frame(message));
        self.recv()
    }

    #[track_caller]
    pub fn greeted(mut self) -> Self {
        let answer = self.ask(&json!({ "hello": { "inline": 0 } }));
        assert!(answer["welcome"].is_object(), "{answer}");
        self
    }

    /// Panics unless the server's next message is a failure with `text`.
    #[track_caller]
    pub fn expect_failure(mut self, text: &str) {
        let answer = self.recv();
        assert!(answer["failed"].as_str().is_some_and(|reason| reason.contains(text)), "{text:?} in {answer}");
    }
}
