//! Amounts of memory, by the size of their pages.

use std::collections::BTreeMap;
use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};
use serde_with::{DeserializeFromStr, SerializeDisplay};

/// A kind of memory. Each is counted apart.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr,
)]
pub enum Pages {
    Normal,
    /// Hugepages of this many bytes each.
    Huge(u64),
}

impl FromStr for Pages {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        if text == "normal" { Ok(Self::Normal) } else { text.parse().map(Self::Huge) }
    }
}

impl fmt::Display for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Normal => f.write_str("normal"),
            Self::Huge(size) => write!(f, "{size}"),
        }
    }
}

/// Bytes of each kind. Collecting adds them up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "BTreeMap<Pages, u64>")]
pub struct Memory(
    /// Sorted. It mostly has one kind, for which a map would take ten times the room.
    Vec<(Pages, u64)>,
);

impl FromIterator<(Pages, u64)> for Memory {
    fn from_iter<I: IntoIterator<Item = (Pages, u64)>>(amounts: I) -> Self {
        let mut sums: Vec<(Pages, u64)> = Vec::new();
        for (pages, bytes) in amounts.into_iter().filter(|(_, bytes)| *bytes > 0) {
            match sums.binary_search_by_key(&pages, |(kind, _)| *kind) {
                Ok(at) => sums[at].1 = sums[at].1.saturating_add(bytes),
                Err(at) => sums.insert(at, (pages, bytes)),
            }
        }
        Self(sums)
    }
}

impl From<BTreeMap<Pages, u64>> for Memory {
    fn from(amounts: BTreeMap<Pages, u64>) -> Self {
        amounts.into_iter().collect()
    }
}

impl Serialize for Memory {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl Memory {
    pub fn normal(bytes: u64) -> Self {
        [(Pages::Normal, bytes)].into_iter().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, pages: Pages) -> u64 {
        self.iter().find(|(kind, _)| *kind == pages).map_or(0, |(_, bytes)| bytes)
    }

    /// Each kind of which it has some.
    pub fn iter(&self) -> impl Iterator<Item = (Pages, u64)> + '_ {
        self.0.iter().copied()
    }

    pub fn plus(&self, other: &Self) -> Self {
        self.iter().chain(other.iter()).collect()
    }

    /// What it has more of than `other`.
    pub fn minus(&self, other: &Self) -> Self {
        self.iter().map(|(pages, bytes)| (pages, bytes.saturating_sub(other.of(pages)))).collect()
    }

    pub fn at_least(&self, other: &Self) -> Self {
        self.plus(&other.minus(self))
    }

    pub fn at_most(&self, other: &Self) -> Self {
        self.minus(&self.minus(other))
    }
}
