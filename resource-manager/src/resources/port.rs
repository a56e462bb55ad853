//! Ports of the node's own addresses.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub protocol: Protocol,
    /// Every address, if `None`.
    pub address: Option<IpAddr>,
    pub number: u16,
}

impl Port {
    /// Whether binding one keeps the other from being bound.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.protocol, self.number) == (other.protocol, other.number)
            && self.address.zip(other.address).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = match self.protocol {
            Protocol::Tcp => "TCP",
            Protocol::Udp => "UDP",
            Protocol::Sctp => "SCTP",
        };
        match self.address {
            Some(address) => write!(f, "{}/{protocol}", SocketAddr::new(address, self.number)),
            None => write!(f, "{}/{protocol}", self.number),
        }
    }
}
