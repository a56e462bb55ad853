//! What a workload can take of the node. It fails if it cannot.
//!
//! | Word | It |
//! | --- | --- |
//! | `memory=MIB` | Fills that much memory |
//! | `huge=MIB` | Fills that much of `/huge/pages`, which stays when it has gone |
//! | `listen=PORT` | Binds a TCP port |

use std::fs::File;
use std::mem::forget;
use std::net::{Ipv4Addr, TcpListener};

use rustix::fs::{FallocateFlags, fallocate};

/// Returns whether `how` is one of these.
pub fn act(how: &str, amount: &str) -> bool {
    let bytes = || amount.parse::<usize>().unwrap() << 20;
    match how {
        "memory" => forget(std::hint::black_box(vec![1_u8; bytes()])),
        "huge" => {
            let file = File::create("/huge/pages").unwrap();
            fallocate(file, FallocateFlags::empty(), 0, bytes() as u64).unwrap();
        }
        "listen" => {
            forget(TcpListener::bind((Ipv4Addr::UNSPECIFIED, amount.parse().unwrap())).unwrap())
        }
        _ => return false,
    }
    true
}
