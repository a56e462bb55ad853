//! The kinds of value in a config. Each is checked as it is read, so that an error has a line.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use resource_manager::{BadPolicy, ClassName, DeviceUser, Memory, Pages, Policy};
use serde::{Deserialize, Deserializer, de};

use crate::util::units::parse_duration;

/// A value that is read from a string or a number by its `FromStr`.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(std::marker::PhantomData<T>);
        impl<T: FromStr<Err: Display>> de::Visitor<'_> for Visitor<T> {
            type Value = T;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a string in quotes")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
                text.trim().parse().map_err(E::custom)
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
                self.visit_str(&number.to_string())
            }
        }
        deserializer.deserialize_any(Visitor(std::marker::PhantomData)).map(Self)
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AbsolutePath(pub PathBuf);

impl FromStr for AbsolutePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with('/') {
            return Err(format!("{text:?} is not an absolute path; start it with /"));
        }
        Ok(Self(text.into()))
    }
}

#[derive(Debug, PartialEq)]
pub struct Glob(pub glob::Pattern);

impl FromStr for Glob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        AbsolutePath::from_str(text)?;
        let pattern = glob::Pattern::new(text);
        pattern.map(Self).map_err(|error| format!("{text:?} is not a glob: {}", error.msg))
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClassKey(pub ClassName);

impl FromStr for ClassKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !text.starts_with(|c: char| c.is_ascii_alphabetic()) || !text.chars().all(plain) {
            return Err(format!("{text:?} cannot name a class; use a letter, then a-z 0-9 - _ ."));
        }
        Ok(Self(ClassName(text.to_owned())))
    }
}

#[derive(Debug, PartialEq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_duration(text).map(Self).map_err(|error| error.to_string())
    }
}

#[derive(Debug, PartialEq)]
pub struct GroupId(pub u32);

impl FromStr for GroupId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let gid = text.parse().ok().or_else(|| crate::linux::accounts::group_id(text)).map(Self);
        gid.ok_or_else(|| format!("there is no group {text:?}; create it, or give a group id"))
    }
}

/// An extended resource, such as `example.com/fpga`.
#[derive(Debug, PartialEq)]
pub struct ResourceName(pub String);

impl FromStr for ResourceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let valid = |part: &str, most, plain: fn(char) -> bool| {
            let edge = |c: char| c.is_ascii_alphanumeric();
            part.len() <= most
                && part.starts_with(edge)
                && part.ends_with(edge)
                && part.chars().all(plain)
        };
        let fits = text.split_once('/').is_some_and(|(domain, name)| {
            valid(domain, 244, |c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c))
                && valid(name, 63, |c| c.is_ascii_alphanumeric() || "-_.".contains(c))
                && !domain.ends_with("kubernetes.io")
        });
        fits.then(|| Self(text.to_owned())).ok_or_else(|| {
            format!("{text:?} cannot name a resource; write one such as example.com/fpga, outside kubernetes.io")
        })
    }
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

/// An amount of space.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Bytes(u64),
    Percent(u8),
}

impl FromStr for Space {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let space = match text.strip_suffix('%') {
            Some(share) => share.trim().parse().ok().filter(|n| *n <= 100).map(Self::Percent),
            None => text.parse().ok().map(|size: ByteSize| Self::Bytes(size.as_u64())),
        };
        space.ok_or_else(|| format!("{text:?} is not a size; write one such as 500MB, 10GiB or 5%"))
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

impl FromStr for Foreign {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "block" => Ok(Self::Block),
            "allow-services" => Ok(Self::AllowServices),
            "warn" => Ok(Self::Warn),
            _ => Err(format!(
                "{text:?} is not a policy; write \"block\", \"allow-services\" or \"warn\""
            )),
        }
    }
}

/// After which owners a device is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Always,
    /// All but one whose main process exited by itself with status 0.
    Unclean,
}

impl FromStr for When {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "always" => Ok(Self::Always),
            "unclean" => Ok(Self::Unclean),
            _ => Err(format!("{text:?} is not a time to reset; write \"always\" or \"unclean\"")),
        }
    }
}

/// A program and its arguments. No shell reads it.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct CommandLine(pub Vec<String>);

impl TryFrom<Vec<String>> for CommandLine {
    type Error = &'static str;

    fn try_from(words: Vec<String>) -> Result<Self, Self::Error> {
        let embeds = |word: &String, mark| word.contains(mark) && word != mark;
        if words.iter().any(|word| embeds(word, "{device}") || embeds(word, "{id}")) {
            return Err(
                "{device} and {id} must be whole arguments; in a script, use $HOLDOVER_DEVICE",
            );
        }
        let unknown = |word: &String| {
            let name = word.strip_prefix('{').and_then(|word| word.strip_suffix('}'));
            name.is_some_and(|name| {
                !name.is_empty()
                    && name.chars().all(char::is_alphabetic)
                    && !matches!(name, "device" | "id")
            })
        };
        match words.first() {
            _ if words.iter().any(unknown) => Err("the only placeholders are {device} and {id}"),
            Some(path) if path.starts_with('/') => Ok(Self(words)),
            Some(name) if !name.is_empty() && !name.contains(['/', ' ', '{']) => Ok(Self(words)),
            _ => Err(
                "start the command with a program's name or full path, and give each argument apart",
            ),
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Timeout(pub Duration);

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = Some(parse_duration(text).map_err(|error| error.to_string())?)
            .filter(|span| !span.is_zero() && span.as_secs() <= 86400);
        span.map(Self).ok_or_else(|| {
            format!("{text:?} cannot be a timeout; give more than 0, and at most 24h")
        })
    }
}
