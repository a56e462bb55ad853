//! Parsers for the values of flags.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use holdover_api::v1::ClassCount;
use holdover_api::v1::prioritize_request::To;
use resource_manager::{BadPolicy, Policy};

use crate::util::units::{BadDuration, parse_duration};

/// Each message is the remedy. clap prints the flag and the value before it.
#[derive(Debug, thiserror::Error)]
pub enum BadValue {
    #[error("write a path, an id, or CLASS:COUNT with a count of 1 or more")]
    Device,
    #[error(
        "give a whole number from 1; name CPUs with --cpuset, or leave both out for the shared CPUs"
    )]
    CpuCount,
    #[error("write a size such as 500MB or 8GiB")]
    Size,
    #[error(transparent)]
    Duration(#[from] BadDuration),
    #[error("no job can run for no time; leave it out for no limit")]
    ZeroRuntime,
    #[error("give a process's id, or self")]
    Pid,
    #[error("give a whole number from 1")]
    Count,
    #[error("there is no such user; give a name or a uid")]
    User,
    #[error("give top, bottom or a whole number")]
    Priority,
}

#[derive(Clone)]
pub enum DeviceArg {
    Path(PathBuf),
    Class(ClassCount),
    /// A class or an id; only the agent can tell.
    Name(String),
}

pub fn parse_device(text: &str) -> Result<DeviceArg, BadValue> {
    let text = text.trim();
    // A MIG slice's id has slashes, and a PCI address colons.
    if text.contains('/') && !text.to_lowercase().starts_with("mig-") {
        return Ok(DeviceArg::Path(text.into()));
    }
    match text.split(':').collect::<Vec<_>>()[..] {
        [""] | ["", _] => Err(BadValue::Device),
        [class, count] => {
            let count: NonZeroU32 = count.trim().parse().map_err(|_| BadValue::Device)?;
            let class = class.trim().to_lowercase();
            Ok(DeviceArg::Class(ClassCount { class, count: count.get() }))
        }
        _ => Ok(DeviceArg::Name(text.to_owned())),
    }
}

pub fn parse_cpu_count(text: &str) -> Result<NonZeroU32, BadValue> {
    text.trim().parse().map_err(|_| BadValue::CpuCount)
}

pub fn parse_count(text: &str) -> Result<NonZeroU32, BadValue> {
    text.trim().parse().map_err(|_| BadValue::Count)
}

pub fn parse_user(text: &str) -> Result<u32, BadValue> {
    crate::linux::accounts::user_id(text.trim()).ok_or(BadValue::User)
}

pub fn parse_priority(text: &str) -> Result<To, BadValue> {
    match text.trim().to_lowercase().as_str() {
        "top" => Ok(To::Top(true)),
        "bottom" => Ok(To::Top(false)),
        number => number.parse().map(To::Priority).map_err(|_| BadValue::Priority),
    }
}

pub fn parse_policy(text: &str) -> Result<String, BadPolicy> {
    text.parse::<Policy>().map(|_| text.to_owned())
}

pub fn parse_memory(text: &str) -> Result<u64, BadValue> {
    Ok(text.trim().parse::<ByteSize>().map_err(|_| BadValue::Size)?.as_u64())
}

pub fn parse_runtime(text: &str) -> Result<Duration, BadValue> {
    let runtime = parse_duration(text)?;
    if runtime.is_zero() { Err(BadValue::ZeroRuntime) } else { Ok(runtime) }
}

/// A pid, or `self` for the command's own.
pub fn parse_pid(text: &str) -> Result<u32, BadValue> {
    match text.trim() {
        word if word.eq_ignore_ascii_case("self") => Ok(std::process::id()),
        number => number.parse().map(NonZeroU32::get).map_err(|_| BadValue::Pid),
    }
}
