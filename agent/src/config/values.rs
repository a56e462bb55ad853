//! The kinds of value in a config. Each is checked as it is read, so that an error has a line.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use glob::Pattern;
use resource_manager::{BadPolicy, ClassName, DeviceUser, Memory, Pages, Policy};
use serde::{Deserialize, Deserializer, de};

use crate::linux::accounts::group_id;
use crate::util::units::parse_duration;

/// Reads a string, less the spaces around it, or a number as it is written.
fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => Ok(text.trim().to_owned()),
        toml::Value::Integer(number) => Ok(number.to_string()),
        toml::Value::Float(number) => Ok(number.to_string()),
        other => Err(de::Error::invalid_type(
            de::Unexpected::Other(other.type_str()),
            &"a string in quotes",
        )),
    }
}

#[derive(Debug, PartialEq)]
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

/// Has each type read by a function from text, and says what is wrong with a text for which that gives `None`.
macro_rules! read_by {
    ($($kind:ty: $parse:expr, $problem:literal;)*) => {$(
        impl<'de> Deserialize<'de> for $kind {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let (text, parse): (_, fn(&str) -> Option<Self>) = (text(deserializer)?, $parse);
                parse(&text).ok_or_else(|| de::Error::custom(format!($problem, text)))
            }
        }
    )*};
}

read_by! {
    AbsolutePath: |text| text.starts_with('/').then(|| Self(text.into())),
        "{:?} is not an absolute path; start it with /";
    Glob: |text| Pattern::new(text).ok().filter(|_| text.starts_with('/')).map(Self),
        "{:?} is not a glob of an absolute path; start it with /, and close each [";
    PodGlob: |text| Pattern::new(&text.to_lowercase()).ok().filter(|_| text.matches('/').count() == 1).map(Self),
        "{:?} is not NAMESPACE/NAME; write one such as kube-system/*";
    ClassKey: |text| is_class_name(text).then(|| Self(ClassName(text.into()))),
        "{:?} cannot name a class; use a letter, then a-z 0-9 - _ .";
    ResourceName: |text| is_resource_name(text).then(|| Self(text.into())),
        "{:?} cannot name a resource; write one such as example.com/fpga, outside kubernetes.io";
    GroupId: |text| text.parse().ok().or_else(|| group_id(text)).map(Self),
        "there is no group {:?}; create it, or give a group id";
    Span: |text| parse_duration(text).ok().map(Self),
        "{:?} is not a duration; write one such as 500ms, 30s, 2m or 1h";
    Runtime: |text| parse_duration(text).ok().filter(|span| !span.is_zero()).map(Self),
        "{:?} cannot be a run time; write one such as 30m or 2d, or leave the key out for no limit";
    Timeout: |text| parse_duration(text).ok().filter(|span| !span.is_zero() && span.as_secs() <= 86400).map(Self),
        "{:?} cannot be a timeout; give a duration of more than 0, and at most 24h";
    Space: Space::parse, "{:?} is not a size; write one such as 500MB, 10GiB or 5%";
    Foreign: |text| one_of(text, [("block", Self::Block), ("allow-services", Self::AllowServices), ("warn", Self::Warn)]),
        "{:?} is not a policy; write \"block\", \"allow-services\" or \"warn\"";
    When: |text| one_of(text, [("always", Self::Always), ("unclean", Self::Unclean)]),
        "{:?} is not a time to reset; write \"always\" or \"unclean\"";
}

fn one_of<T>(text: &str, choices: impl IntoIterator<Item = (&'static str, T)>) -> Option<T> {
    Some(choices.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text))?.1)
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AbsolutePath(pub PathBuf);

#[derive(Debug, PartialEq)]
pub struct Glob(pub Pattern);

/// Of `NAMESPACE/NAME`.
#[derive(Debug, PartialEq)]
pub struct PodGlob(pub Pattern);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClassKey(pub ClassName);

#[derive(Debug, PartialEq)]
pub struct Span(pub Duration);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Runtime(pub Duration);

#[derive(Debug, PartialEq)]
pub struct Timeout(pub Duration);

#[derive(Debug, PartialEq)]
pub struct GroupId(pub u32);

/// An extended resource, such as `example.com/fpga`.
#[derive(Debug, PartialEq)]
pub struct ResourceName(pub String);

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

fn is_class_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic()) && text.chars().all(is_name_char)
}

fn is_resource_name(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    let is_valid = |part: &str, most| {
        part.len() <= most
            && part.starts_with(is_edge)
            && part.ends_with(is_edge)
            && part.chars().all(is_name_char)
    };
    let (domain, name) = text.split_once('/').unwrap_or_default();
    let is_domain = !domain.contains(|c: char| c == '_' || c.is_ascii_uppercase());
    is_domain && is_valid(domain, 244) && is_valid(name, 63) && !domain.ends_with("kubernetes.io")
}

#[derive(Debug, PartialEq)]
pub struct PolicyKey(pub &'static str);

impl FromStr for PolicyKey {
    type Err = BadPolicy;

    fn from_str(text: &str) -> Result<Self, BadPolicy> {
        let known = Policy::KEYS.iter().find(|key| key.eq_ignore_ascii_case(text));
        known.map(|key| Self(key)).ok_or_else(|| BadPolicy::Key(text.to_owned()))
    }
}

/// The `[policy]` table.
#[derive(Debug, Default, PartialEq)]
pub struct PolicyTable(pub Policy);

impl<'de> Deserialize<'de> for PolicyTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for PolicyTable {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key()? {
            map.next_value_seed(PolicyValue(&mut self.0, key))?;
        }
        Ok(self)
    }
}

/// It is checked while it is being read, so that its error has its line.
struct PolicyValue<'a>(&'a mut Policy, String);

impl<'de> de::DeserializeSeed<'de> for PolicyValue<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.0.set(&self.1, &String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// The config's `memory_pool`.
#[derive(Clone, Copy)]
pub struct MemoryPool(pub Option<Space>);

impl MemoryPool {
    /// What holds may have of all that there is.
    pub fn of(self, all: Memory) -> Memory {
        let bytes = match self.0 {
            None => return all,
            Some(Space::Bytes(bytes)) => bytes,
            Some(Space::Percent(share)) => all.of(Pages::Normal) / 100 * u64::from(share),
        };
        all.minus(&Memory::normal(all.of(Pages::Normal).saturating_sub(bytes)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Bytes(u64),
    Percent(u8),
}

impl Space {
    fn parse(text: &str) -> Option<Self> {
        match text.strip_suffix('%') {
            Some(share) => share.trim().parse().ok().filter(|n| *n <= 100).map(Self::Percent),
            None => text.parse().ok().map(|size: ByteSize| Self::Bytes(size.as_u64())),
        }
    }
}

/// What a process outside every hold does to a device that it has open. The strictest comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Foreign {
    Block,
    /// It blocks, unless it is a standing service of the host.
    #[default]
    AllowServices,
    Warn,
}

impl Foreign {
    pub fn allows(self, user: &DeviceUser) -> bool {
        user.hold.is_none()
            && (self == Self::Warn || (self == Self::AllowServices && user.service.is_some()))
    }
}

/// After which owners a device is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Always,
    /// All but one whose main process exited by itself with status 0.
    Unclean,
}

/// A program and its arguments. No shell reads it.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct CommandLine(pub Vec<String>);

impl TryFrom<Vec<String>> for CommandLine {
    type Error = &'static str;

    fn try_from(words: Vec<String>) -> Result<Self, Self::Error> {
        let is_unknown = |name: &str| {
            !matches!(name, "" | "device" | "id") && name.chars().all(char::is_alphabetic)
        };
        for word in &words {
            if ["{device}", "{id}"].iter().any(|mark| word.contains(mark) && word != mark) {
                return Err(
                    "{device} and {id} must be whole arguments; in a script, use $HOLDOVER_DEVICE",
                );
            }
            if word
                .strip_prefix('{')
                .and_then(|rest| rest.strip_suffix('}'))
                .is_some_and(is_unknown)
            {
                return Err("the only placeholders are {device} and {id}");
            }
        }
        let program = words.first().map_or("", String::as_str);
        if program.is_empty() || (!program.starts_with('/') && program.contains(['/', ' ', '{'])) {
            return Err(
                "start the command with a program's name or full path, and give each argument apart",
            );
        }
        Ok(Self(words))
    }
}
