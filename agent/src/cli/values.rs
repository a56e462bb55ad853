//! The values of flags.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use resource_manager::{BadPolicy, Policy};

use crate::util::units::parse_duration;

#[derive(Clone)]
pub enum DeviceArg {
    Path(PathBuf),
    Class(String, NonZeroU32),
    /// A class or an id; only the agent can tell.
    Name(String),
}

pub fn parse_device(text: &str) -> Result<DeviceArg, String> {
    let text = text.trim();
    // A MIG slice's id has slashes, and a PCI address colons.
    if text.contains('/') && !text.to_lowercase().starts_with("mig-") {
        return Ok(DeviceArg::Path(text.into()));
    }
    let remedy = || "write a path, an id, or CLASS:COUNT with a count of 1 or more".to_owned();
    match text.split_once(':').filter(|(_, count)| !count.contains(':')) {
        None if !text.is_empty() => Ok(DeviceArg::Name(text.to_owned())),
        None | Some(("", _)) => Err(remedy()),
        Some((class, count)) => Ok(DeviceArg::Class(
            class.trim().to_lowercase(),
            count.trim().parse().map_err(|_| remedy())?,
        )),
    }
}

pub fn parse_cpu_count(text: &str) -> Result<NonZeroU32, &'static str> {
    text.trim().parse().map_err(|_| {
        "give a whole number from 1; name CPUs with --cpuset, or leave both out for the shared CPUs"
    })
}

pub fn parse_policy(text: &str) -> Result<String, BadPolicy> {
    text.parse::<Policy>().map(|_| text.to_owned())
}

pub fn parse_memory(text: &str) -> Result<u64, &'static str> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|it| it.as_u64()).map_err(|_| "write a size such as 500MB or 8GiB")
}

pub fn parse_runtime(text: &str) -> Result<Duration, String> {
    let span = Some(parse_duration(text)?).filter(|span| !span.is_zero());
    span.ok_or_else(|| "no job can run for no time; leave it out for no limit".to_owned())
}

/// A pid, or `self` for the command's own.
pub fn parse_pid(text: &str) -> Result<u32, &'static str> {
    match text.trim() {
        word if word.eq_ignore_ascii_case("self") => Ok(std::process::id()),
        number => number.parse().map(NonZeroU32::get).map_err(|_| "give a process's id, or self"),
    }
}
