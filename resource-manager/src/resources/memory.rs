//! Amounts of memory, by the size of their pages.

use std::collections::BTreeMap;
use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory(BTreeMap<Pages, u64>);

impl FromIterator<(Pages, u64)> for Memory {
    fn from_iter<I: IntoIterator<Item = (Pages, u64)>>(amounts: I) -> Self {
        let mut sums = BTreeMap::<_, u64>::new();
        for (pages, bytes) in amounts.into_iter().filter(|(_, bytes)| *bytes > 0) {
            let sum = sums.entry(pages).or_default();
            *sum = sum.saturating_add(bytes);
        }
        Self(sums)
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
        self.0.get(&pages).copied().unwrap_or(0)
    }

    /// Each kind of which it has some.
    pub fn iter(&self) -> impl Iterator<Item = (Pages, u64)> + '_ {
        self.0.iter().map(|(pages, bytes)| (*pages, *bytes))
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
