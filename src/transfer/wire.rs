//! The frames of the control channel, as `docs/transfer.md` describes them. Nothing here does I/O.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;

use crate::error::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"RVXF";
const VERSION: u16 = 1;

/// The most ports that an engine uses.
pub(super) const MAX_NICS: usize = 32;
/// The most separate runs of bytes in one offer.
pub(super) const MAX_RUNS: usize = 1 << 20;
/// The most bytes in a message or in credentials.
pub(super) const MAX_MESSAGE: usize = 4096;
const MAX_TEXT: usize = 1024;
const MAX_NAME: usize = 80;
const MAX_ADDRESS: usize = 256;
/// The longest frame before a peer has been admitted, and after.
pub(super) const MAX_GREETING: usize = 16 << 10;
pub(super) const MAX_FRAME: usize = MAX_RUNS * 16 + MAX_GREETING;

/// What a peer is told about one port of a device.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct NicInfo {
    pub(super) name: String,
    /// Only ports with the same value can reach each other.
    pub(super) fabric: u8,
    pub(super) ip: Option<IpAddr>,
}

/// One attempt to connect a path. The ports are indices into the lists of the two greetings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Attempt {
    pub(super) client_nic: u8,
    pub(super) server_nic: u8,
    pub(super) number: u32,
}

/// How one port reaches a pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Key {
    pub(super) addr: u64,
    pub(super) rkey: u32,
    pub(super) distance: u8,
}

/// The pages of a lease. Decoding checks that no run is empty, and that their lengths add up without overflow.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Terms {
    pub(super) lease: u64,
    pub(super) writable: bool,
    pub(super) pool_len: usize,
    pub(super) keys: Vec<Key>,
    /// Offsets into the pool.
    pub(super) runs: Vec<Range<usize>>,
    /// The sum of their lengths, which is not sent.
    pub(super) len: usize,
    /// Whether they are known to be all of one length.
    pub(super) is_even: bool,
    pub(super) message: Vec<u8>,
}

/// What became of an offer.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Report {
    /// Of the transfers that succeeded.
    pub(super) bytes: u64,
    pub(super) failure: Option<String>,
    pub(super) message: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Frame {
    Hello {
        engine: u64,
        nics: Vec<NicInfo>,
        credentials: Vec<u8>,
    },
    Welcome {
        engine: u64,
        session: u64,
        nics: Vec<NicInfo>,
    },
    /// Refuses a client, or ends a session.
    Close {
        reason: String,
    },
    Dial {
        attempt: Attempt,
        address: Vec<u8>,
    },
    Up {
        attempt: Attempt,
    },
    /// With no `failure`, the path was stopped on purpose and can be connected again at once.
    Down {
        attempt: Attempt,
        failure: Option<String>,
    },
    Offer(Terms),
    Release {
        lease: u64,
        report: Report,
    },
    Revoke {
        lease: u64,
    },
    Message(Vec<u8>),
    /// One message has been taken from the inbox.
    Credit,
    /// The server awaits a second TCP connection at the address of this port.
    Backup {
        nic: u8,
        port: u16,
        token: u64,
    },
    /// A frame of a later version, which this one may skip.
    Optional,
}

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn put(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.put(value.to_be_bytes())
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.put((bytes.len() as u16).to_be_bytes()).put(bytes)
    }

    fn text(&mut self, text: &str, most: usize) -> &mut Self {
        let end = (0..=text.len().min(most)).rfind(|&end| text.is_char_boundary(end));
        self.bytes(&text.as_bytes()[..end.unwrap_or(0)])
    }

    fn failure(&mut self, failure: &Option<String>) -> &mut Self {
        self.put([failure.is_some().into()]).text(failure.as_deref().unwrap_or_default(), MAX_TEXT)
    }

    fn attempt(&mut self, attempt: &Attempt) -> &mut Self {
        self.put([attempt.client_nic, attempt.server_nic]).put(attempt.number.to_be_bytes())
    }

    fn greeting(&mut self, engine: u64, nics: &[NicInfo]) -> &mut Self {
        self.put(MAGIC).put(VERSION.to_be_bytes()).u64(engine).put([nics.len() as u8]);
        for nic in nics {
            let ip = match nic.ip {
                Some(IpAddr::V4(ip)) => ip.to_ipv6_mapped(),
                Some(IpAddr::V6(ip)) => ip,
                None => Ipv6Addr::UNSPECIFIED,
            };
            self.put([nic.fabric]).put(ip.octets()).text(&nic.name, MAX_NAME);
        }
        self
    }

    fn terms(&mut self, terms: &Terms) -> &mut Self {
        self.u64(terms.lease).put([terms.writable.into()]).u64(terms.pool_len as u64).bytes(&terms.message);
        self.put([terms.keys.len() as u8]);
        for key in &terms.keys {
            self.u64(key.addr).put(key.rkey.to_be_bytes()).put([key.distance]);
        }
        self.put((terms.runs.len() as u32).to_be_bytes());
        let start = self.0.len();
        self.0.resize(start + terms.runs.len() * 16, 0);
        for (place, run) in self.0[start..].as_chunks_mut::<16>().0.iter_mut().zip(&terms.runs) {
            *place = ((run.start as u128) << 64 | (run.end - run.start) as u128).to_be_bytes();
        }
        self
    }
}

fn malformed(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the transfer protocol: {what}"))
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(|| malformed("a frame ends too soon"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|at| bytes[at]))
    }

    fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn bytes(&mut self, most: usize) -> Result<Vec<u8>> {
        let len = at_most(self.u16()?.into(), most, "bytes in a field")?;
        self.take(len).map(<[u8]>::to_vec)
    }

    /// The text goes into errors and logs, so anything but printable ASCII becomes a question mark.
    fn text(&mut self, most: usize) -> Result<String> {
        let printable = |byte: u8| if byte == b' ' || byte.is_ascii_graphic() { char::from(byte) } else { '?' };
        Ok(self.bytes(most)?.into_iter().map(printable).collect())
    }

    fn failure(&mut self) -> Result<Option<String>> {
        let (failed, text) = (self.u8()? != 0, self.text(MAX_TEXT)?);
        Ok(failed.then_some(text))
    }

    fn attempt(&mut self) -> Result<Attempt> {
        Ok(Attempt { client_nic: self.u8()?, server_nic: self.u8()?, number: self.u32()? })
    }

    fn per_nic<T>(&mut self, mut one: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..at_most(self.u8()?.into(), MAX_NICS, "ports")?).map(|_| one(self)).collect()
    }

    fn greeting(&mut self) -> Result<(u64, Vec<NicInfo>)> {
        if self.array()? != MAGIC {
            return Err(malformed("its greeting is not that of a transfer engine"));
        }
        let version = self.u16()?;
        if version != VERSION {
            return Err(malformed(format_args!("a greeting has version {version}, and only {VERSION} is known")));
        }
        let nic = |from: &mut Self| {
            let (fabric, ip) = (from.u8()?, Ipv6Addr::from(from.array::<16>()?));
            Ok(NicInfo { fabric, ip: (!ip.is_unspecified()).then(|| ip.to_canonical()), name: from.text(MAX_NAME)? })
        };
        Ok((self.u64()?, self.per_nic(nic)?))
    }

    fn terms(&mut self) -> Result<Terms> {
        let (lease, writable, pool_len) = (self.u64()?, self.u8()? != 0, self.u64()?);
        let message = self.bytes(MAX_MESSAGE)?;
        let keys = self.per_nic(|from| Ok(Key { addr: from.u64()?, rkey: from.u32()?, distance: from.u8()? }))?;
        let count = at_most(self.u32()? as usize, MAX_RUNS, "runs in an offer")?;
        let (mut total, mut valid) =
            (0u128, count > 0 && keys.iter().all(|key| key.addr.checked_add(pool_len).is_some()));
        // No length is more than all their bits together, so those show whether all are the same.
        let mut bits = 0;
        let run = |bytes: &[u8; 16]| {
            let both = u128::from_be_bytes(*bytes);
            let (start, len) = ((both >> 64) as u64, both as u64);
            let end = start.wrapping_add(len);
            (total, bits) = (total + u128::from(len), bits | len);
            valid &= start < end && end <= pool_len;
            start as usize..end as usize
        };
        let runs = self.take(count * 16)?.as_chunks().0.iter().map(run).collect();
        if !valid || isize::try_from(total.max(pool_len.into())).is_err() {
            return Err(malformed("an offer is empty, or does not lie within its pool"));
        }
        let (len, is_even) = (total as usize, u128::from(bits) * count as u128 == total);
        Ok(Terms { lease, writable, pool_len: pool_len as usize, keys, runs, len, is_even, message })
    }
}

fn at_most(count: usize, most: usize, what: &str) -> Result<usize> {
    if count > most {
        Err(malformed(format_args!("{count} {what} are more than the {most} allowed")))
    } else {
        Ok(count)
    }
}

impl Frame {
    /// Appends the frame to `out`.
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        let mut to = Writer(out);
        let to = to.put([0; 4]);
        match self {
            Self::Hello { engine, nics, credentials } => to.put([1]).greeting(*engine, nics).bytes(credentials),
            Self::Welcome { engine, session, nics } => to.put([2]).greeting(*engine, nics).u64(*session),
            Self::Close { reason } => to.put([3]).text(reason, MAX_TEXT),
            Self::Dial { attempt, address } => to.put([4]).attempt(attempt).bytes(address),
            Self::Up { attempt } => to.put([5]).attempt(attempt),
            Self::Down { attempt, failure } => to.put([6]).attempt(attempt).failure(failure),
            Self::Offer(terms) => to.put([7]).terms(terms),
            Self::Release { lease, report } => {
                to.put([8]).u64(*lease).u64(report.bytes).failure(&report.failure).bytes(&report.message)
            }
            Self::Revoke { lease } => to.put([9]).u64(*lease),
            Self::Message(bytes) => to.put([10]).bytes(bytes),
            Self::Credit => to.put([11]),
            Self::Backup { nic, port, token } => to.put([12, *nic]).put(port.to_be_bytes()).u64(*token),
            Self::Optional => to.put([128]),
        };
        let len = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&len.to_be_bytes());
    }

    /// How many bytes the frame at the start of `input` takes, as far as `input` shows.
    pub(super) fn needs(input: &[u8], most: usize) -> Result<usize> {
        let Some(len) = input.first_chunk() else { return Ok(4) };
        Ok(4 + at_most(u32::from_be_bytes(*len) as usize, most, "bytes in a frame")?)
    }

    /// Takes a frame of up to `most` bytes from the start of `input`, if all of it is there.
    pub(super) fn decode(input: &mut &[u8], most: usize) -> Result<Option<Self>> {
        let Some(frame) = input.split_off(..Self::needs(input, most)?) else { return Ok(None) };
        let mut from = Reader(&frame[4..]);
        Ok(Some(match from.u8()? {
            1 => {
                let (engine, nics) = from.greeting()?;
                Self::Hello { engine, nics, credentials: from.bytes(MAX_MESSAGE)? }
            }
            2 => {
                let (engine, nics) = from.greeting()?;
                Self::Welcome { engine, nics, session: from.u64()? }
            }
            3 => Self::Close { reason: from.text(MAX_TEXT)? },
            4 => Self::Dial { attempt: from.attempt()?, address: from.bytes(MAX_ADDRESS)? },
            5 => Self::Up { attempt: from.attempt()? },
            6 => Self::Down { attempt: from.attempt()?, failure: from.failure()? },
            7 => Self::Offer(from.terms()?),
            8 => Self::Release {
                lease: from.u64()?,
                report: Report { bytes: from.u64()?, failure: from.failure()?, message: from.bytes(MAX_MESSAGE)? },
            },
            9 => Self::Revoke { lease: from.u64()? },
            10 => Self::Message(from.bytes(MAX_MESSAGE)?),
            11 => Self::Credit,
            12 => Self::Backup { nic: from.u8()?, port: from.u16()?, token: from.u64()? },
            128.. => Self::Optional,
            other => return Err(malformed(format_args!("no frame has the type {other}"))),
        }))
    }
}

/// The error for a frame that is well formed, and not allowed now.
pub(super) fn unexpected(what: &str) -> Error {
    malformed(what)
}
