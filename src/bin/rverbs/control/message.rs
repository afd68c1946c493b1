//! The control protocol's messages and their frames. docs/rverbs.md gives their order.

use std::net::IpAddr;

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::cpu::Usage;
use crate::spec::{Length, Spec};
use crate::units::printable;

pub const MAGIC: [u8; 4] = *b"RVRB";
const VERSION: u16 = 1;
/// The magic number, the version and the body's length.
const HEADER: usize = 8;
pub const MAX_FRAME: usize = 2048;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// The client's first words.
    Hello(Preferences),
    Welcome(Offer),
    /// Asks for a test. Its queue pairs are connected through rdma_cm, or else by hand with this MTU.
    Setup {
        spec: Spec,
        by_hand: Option<u32>,
    },
    /// The server has the test's memory, and then the client. The ticket lets the client's rdma_cm connections in.
    Ready {
        ticket: u64,
    },
    /// One queue pair's details, when connecting by hand.
    Endpoint(Vec<u8>),
    /// The sender's queue pairs are connected, and this is the memory that its peer may reach.
    Connected {
        memory: Vec<u8>,
    },
    Start(Length),
    Started,
    /// A sign of life during a run.
    Alive,
    /// The sender has sent all that it will in this run. If `cut_short`, its peer should stop too.
    Done {
        sent: u64,
        cut_short: bool,
    },
    Outcome(Outcome),
    /// Ends the test. The server says it too, once it has released everything.
    Finish,
    /// Ends the connection in good order.
    Bye,
    /// Ends the connection with a reason.
    Failed(String),
}

/// What the client wants of the server's end, for all its tests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Preferences {
    pub cpu: Option<usize>,
    pub device: Option<String>,
    pub gid_index: Option<u8>,
    /// The client's own GID and its `ibv_gid_type`, so that the server can pick one of the same sort.
    pub like: Option<(IpAddr, u32)>,
    /// The most bytes to send inline. The offer has as many of those as the server can.
    pub inline: u32,
    /// Asks for the direct path. A server of version 0.1.0 ignores this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub direct: bool,
}

/// The device that the server will use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub device: String,
    pub mtu: u32,
    pub max_inline: u32,
    /// Whether the device has the direct path, if the client asked for it and the server knows of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direct: Option<bool>,
}

/// What one end did in one run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub sent: u64,
    /// `None` when the messages arrive unseen.
    pub received: Option<u64>,
    /// From the first post to the last message's arrival.
    pub seconds: f64,
    pub cpu: Usage,
}

impl Message {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let body = serde_json::to_vec(self)?;
        ensure!(HEADER + body.len() <= MAX_FRAME, "a control message of {} bytes is too long to send", body.len());
        Ok([&MAGIC[..], &VERSION.to_be_bytes(), &(body.len() as u16).to_be_bytes(), &body].concat())
    }

    pub fn decode(frame: &[u8]) -> Result<Self> {
        ensure!(frame_len(frame)? == Some(frame.len()), "the peer sent a frame of the wrong length");
        serde_json::from_slice(&frame[HEADER..])
            .map_err(|error| anyhow!("the peer sent a malformed message: {}", printable(&error.to_string())))
    }

    /// The error for a message that is out of turn.
    pub fn instead_of(&self, wanted: &str) -> anyhow::Error {
        let name: String = format!("{self:?}").chars().take_while(char::is_ascii_alphabetic).collect();
        anyhow!("the peer sent {name} where {wanted} was due")
    }
}

/// The length of the frame that begins with `start`, once its header is whole. A stranger is refused at its first
/// wrong byte.
pub fn frame_len(start: &[u8]) -> Result<Option<usize>> {
    ensure!(start.iter().zip(MAGIC).all(|(byte, magic)| *byte == magic), "the peer does not speak the rverbs protocol");
    let Some(&[.., v0, v1, l0, l1]) = start.first_chunk::<HEADER>() else { return Ok(None) };
    match (u16::from_be_bytes([v0, v1]), HEADER + usize::from(u16::from_be_bytes([l0, l1]))) {
        (VERSION, len @ ..=MAX_FRAME) => Ok(Some(len)),
        (VERSION, len) => bail!("the peer announced a frame of {len} bytes, past the limit of {MAX_FRAME}"),
        (other, _) => bail!(
            "the peer speaks version {other} of the rverbs protocol and this end {VERSION}: use the same rverbs on both"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pattern::mix;
    use crate::spec::tests::PLAIN;

    #[test]
    fn a_frame_is_a_header_and_json() {
        let message = Message::Start(Length::Count(5));
        assert_eq!(message.encode().unwrap(), b"RVRB\0\x01\0\x15{\"start\":{\"count\":5}}");
        assert_eq!(Message::decode(&message.encode().unwrap()).unwrap(), message);
    }

    #[test]
    fn bad_headers_are_refused_before_the_body() {
        for (start, why) in
            [(&b"G"[..], "does not speak"), (b"RVRB\0\x02\0\0", "version 2"), (b"RVRB\0\x01\xff\xff", "past the limit")]
        {
            assert!(frame_len(start).unwrap_err().to_string().contains(why));
        }
        assert_eq!(frame_len(b"RVRB\0").unwrap(), None);
    }

    #[test]
    fn damaged_frames_give_errors_that_are_safe_to_print() {
        let good = Message::Setup { spec: PLAIN, by_hand: None }.encode().unwrap();
        let mut refused = 0;
        for seed in 0..5000 {
            let [at, value, keep, ..] = mix(seed).to_le_bytes();
            let mut frame = good.clone();
            frame[usize::from(at) % good.len()] = value;
            frame.truncate(usize::from(keep) * 4);
            if let Err(error) = Message::decode(&frame) {
                assert!(!error.to_string().contains(char::is_control), "seed {seed}: {error:?}");
                refused += 1;
            }
        }
        assert!(refused > 4500, "{refused}");
    }
}
