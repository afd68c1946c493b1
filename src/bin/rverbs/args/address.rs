//! A host with an optional port.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use anyhow::{Context, Result};

const DEFAULT_PORT: u16 = 18520;

/// Where a server listens: a name, IPv4 or IPv6, and its rdma_cm port.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Looks the name up.
    pub fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        Ok(found.with_context(|| format!("cannot find the host {:?}", self.host))?.collect())
    }
}

/// Where the server at `address` takes `--tcp` clients: one port up, as on iWARP an rdma_cm port is a TCP port.
pub fn tcp_side(mut address: SocketAddr) -> SocketAddr {
    address.set_port(address.port().saturating_add(1));
    address
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_ipv6 = |host: &str| host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
        let wrong = || format!("{text:?} is not an address: write it like node1, 192.0.2.1:7000 or [2001:db8::1]:7000");
        let (host, port) = if is_ipv6(text) {
            (text, None)
        } else if let Some(rest) = text.strip_prefix('[') {
            match rest.split_once(']').filter(|(host, _)| is_ipv6(host)).ok_or_else(wrong)? {
                (host, "") => (host, None),
                (host, port) => (host, Some(port.strip_prefix(':').ok_or_else(wrong)?)),
            }
        } else {
            text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port)))
        };
        if host.is_empty() || port.is_some_and(|port| port.contains(':')) {
            return Err(wrong());
        }
        let port = match port.map(str::parse) {
            None => DEFAULT_PORT,
            Some(Ok(port)) if port < u16::MAX => port,
            Some(_) => return Err(format!("the port of {text:?} must be a number up to {}", u16::MAX - 1)),
        };
        Ok(Self { host: host.to_owned(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_optional_for_names_and_both_families() {
        for (text, full) in [
            ("node1", "node1:18520"),
            ("node1:7", "node1:7"),
            ("192.0.2.1", "192.0.2.1:18520"),
            ("192.0.2.1:0", "192.0.2.1:0"),
            ("::", "[::]:18520"),
            ("2001:db8::1", "[2001:db8::1]:18520"),
            ("[2001:db8::1]", "[2001:db8::1]:18520"),
            ("[2001:db8::1]:7", "[2001:db8::1]:7"),
            ("fe80::1%ib0", "[fe80::1%ib0]:18520"),
            ("[fe80::1%ib0]:7", "[fe80::1%ib0]:7"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in ["", ":7", "node:", "node:x", "node:65535", "node:70000", "[::1", "[::1]7", "[node]:7", "1:2:3"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn tcp_is_one_port_up() {
        let address = "[::1]:7".parse::<Address>().unwrap().resolve().unwrap()[0];
        assert_eq!(tcp_side(address).to_string(), "[::1]:8");
    }
}
