//! Command lines, read as getopt and strtoul read them.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

use lexopt::{Arg, Parser, ValueExt};
use rdma_verbs::{Error, ErrorKind, Result};

/// The command line, at one of its words.
pub struct Args {
    parser: Parser,
    /// The flag that is being read, as it was typed.
    flag: String,
}

/// Calls `take` with each flag, as `-p` or `--port`, and returns the other words. `-h` prints `usage` and exits.
pub fn parse(usage: &str, mut take: impl FnMut(&str, &mut Args) -> Result<()>) -> Result<Vec<String>> {
    let (mut args, mut words) = (Args { parser: Parser::from_env(), flag: String::new() }, Vec::new());
    while let Some(arg) = args.parser.next().map_err(invalid)? {
        let flag = match arg {
            Arg::Short('h') | Arg::Long("help") => {
                println!("{usage}");
                std::process::exit(0);
            }
            Arg::Short(letter) => format!("-{letter}"),
            Arg::Long(name) => format!("--{name}"),
            Arg::Value(word) => {
                words.push(word.string().map_err(invalid)?);
                continue;
            }
        };
        args.flag.clone_from(&flag);
        take(&flag, &mut args)?;
    }
    Ok(words)
}

/// Like [`parse`], for a program that takes nothing but flags.
pub fn parse_flags(usage: &str, take: impl FnMut(&str, &mut Args) -> Result<()>) -> Result<()> {
    match parse(usage, take)?.first() {
        Some(word) => Err(invalid(format!("{word:?} belongs to no flag"))),
        None => Ok(()),
    }
}

impl Args {
    /// The flag's value.
    pub fn text(&mut self) -> Result<String> {
        self.parser.value().and_then(|value| value.string()).map_err(invalid)
    }

    /// The flag's value, in decimal, or in hexadecimal after `0x`.
    pub fn number<N: TryFrom<u64>>(&mut self) -> Result<N> {
        let (text, bits) = (self.text()?, size_of::<N>() * 8);
        let number = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
        let number = number.ok().and_then(|number| N::try_from(number).ok());
        number.ok_or_else(|| invalid(format!("{} takes an unsigned {bits}-bit number, not {text:?}", self.flag)))
    }

    /// The error for a flag that the program does not have.
    pub fn unknown(&self) -> Error {
        invalid(format!("there is no flag {}", self.flag))
    }
}

/// The command line is wrong.
pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("{} (see --help)", message.to_string()))
}

/// The first address of a host.
pub fn lookup(host: &str, port: u16) -> Result<SocketAddr> {
    let found = (host, port).to_socket_addrs().and_then(|mut all| all.next().ok_or(io::ErrorKind::NotFound.into()));
    found.map_err(|cause| Error::new(ErrorKind::InvalidInput, format!("cannot look up {host:?}: {cause}")))
}

/// The flags of `rdma_server` and `rdma_client`, which differ only in the default `host`.
pub fn host_and_service(usage: &str, host: &str) -> Result<(String, String)> {
    let (mut host, mut service) = (host.to_owned(), "7471".to_owned());
    parse_flags(usage, |flag, args| {
        match flag {
            "-s" => host = args.text()?,
            "-p" => service = args.text()?,
            _ => return Err(args.unknown()),
        }
        Ok(())
    })?;
    Ok((host, service))
}
