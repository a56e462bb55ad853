//! Sets of CPUs, and the kernel's list syntax for them.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// A CPU, by the kernel's number for it.
pub type Cpu = u16;

/// The kernel's largest `NR_CPUS`.
const LIMIT: Cpu = 8192;

/// A set of CPUs. Reads and prints as `0-3,8`.
#[derive(Clone, Default, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct CpuSet {
    /// One bit a CPU. Never ends in a zero word, so equal sets compare equal.
    words: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CpuListError {
    #[error("{0:?} is not a CPU number or range; write a list such as 0-3,8")]
    Syntax(String),
    #[error("the range {0}-{1} runs backwards; write {1}-{0}")]
    Backwards(Cpu, Cpu),
    #[error("there is no CPU {0}; CPU numbers are below {LIMIT}")]
    TooLarge(String),
}

impl CpuSet {
    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn contains(&self, cpu: Cpu) -> bool {
        self.word(usize::from(cpu / 64)) >> (cpu % 64) & 1 == 1
    }

    pub fn insert(&mut self, cpu: Cpu) {
        let index = usize::from(cpu / 64);
        if self.words.len() <= index {
            self.words.resize(index + 1, 0);
        }
        self.words[index] |= 1 << (cpu % 64);
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).any(|(ours, theirs)| ours & theirs != 0)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.words.iter().enumerate().all(|(index, word)| word & !other.word(index) == 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = Cpu> + '_ {
        self.words.iter().zip(0..).flat_map(|(&word, index): (_, Cpu)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| index * 64 + bit)
        })
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn combine(&self, other: &Self, op: impl Fn(u64, u64) -> u64) -> Self {
        let len = self.words.len().max(other.words.len());
        let mut words: Vec<_> = (0..len).map(|i| op(self.word(i), other.word(i))).collect();
        while words.last() == Some(&0) {
            words.pop();
        }
        Self { words }
    }
}

impl BitOr for &CpuSet {
    type Output = CpuSet;

    fn bitor(self, other: Self) -> CpuSet {
        self.combine(other, |ours, theirs| ours | theirs)
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;

    fn bitand(self, other: Self) -> CpuSet {
        self.combine(other, |ours, theirs| ours & theirs)
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;

    fn sub(self, other: Self) -> CpuSet {
        self.combine(other, |ours, theirs| ours & !theirs)
    }
}

impl FromIterator<Cpu> for CpuSet {
    fn from_iter<I: IntoIterator<Item = Cpu>>(cpus: I) -> Self {
        let mut set = Self::default();
        for cpu in cpus {
            set.insert(cpu);
        }
        set
    }
}

impl FromStr for CpuSet {
    type Err = CpuListError;

    /// Spaces around numbers are ignored. An empty text is the empty set, as in sysfs.
    fn from_str(text: &str) -> Result<Self, CpuListError> {
        let mut set = Self::default();
        if text.trim().is_empty() {
            return Ok(set);
        }
        for range in text.split(',') {
            let number = |digits: &str| {
                let digits = digits.trim();
                if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
                    return Err(CpuListError::Syntax(range.trim().to_owned()));
                }
                let cpu = digits.parse().ok().filter(|cpu| *cpu < LIMIT);
                cpu.ok_or_else(|| CpuListError::TooLarge(digits.to_owned()))
            };
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(CpuListError::Backwards(first, last));
            }
            set = &set | &(first..=last).collect();
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cpus = self.iter().peekable();
        let mut separator = "";
        while let Some(first) = cpus.next() {
            let mut last = first;
            while let Some(next) = cpus.next_if(|next| *next - 1 == last) {
                last = next;
            }
            write!(f, "{separator}{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(text: &str) -> CpuSet {
        text.parse().unwrap()
    }

    #[test]
    fn prints_the_shortest_list() {
        assert_eq!(set(" 8, 0 - 2,3 ,63,64,200\n").to_string(), "0-3,8,63-64,200");
        assert_eq!(set("\n").to_string(), "");
    }

    #[test]
    fn names_what_is_wrong_with_a_list() {
        let error = |text: &str| text.parse::<CpuSet>().unwrap_err();
        assert_eq!(error("3-1"), CpuListError::Backwards(3, 1));
        assert_eq!(error("0-8192"), CpuListError::TooLarge("8192".into()));
        for (text, range) in [("1,,2", ""), ("-1", "-1"), ("+1", "+1"), ("1 2", "1 2"), ("a", "a")]
        {
            assert_eq!(error(text), CpuListError::Syntax(range.into()));
        }
    }

    #[test]
    fn sets_of_different_widths_combine() {
        assert_eq!(&set("1,100") - &set("100"), set("1"));
        assert_eq!(&set("1") | &set("100"), set("1,100"));
        assert!((&set("1") & &set("100")).is_empty());
        assert!(set("1").is_subset(&set("1,100")) && !set("1,100").is_subset(&set("1")));
    }
}
