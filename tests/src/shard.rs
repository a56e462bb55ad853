//! One of several equal shares of a long suite, so that each can run by itself.

use std::str::FromStr;

/// Written `I/N`, with `I` from 1.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
        match numbers {
            Some((index, count)) if (1..=count).contains(&index) => Ok(Self { index, count }),
            _ => Err(format!("{text:?} is no shard; write 2/4 for the second of four")),
        }
    }
}

impl Shard {
    /// Neighbours go to different shards, since they tend to take equally long.
    pub fn of<T>(self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        all.into_iter().skip(self.index - 1).step_by(self.count).collect()
    }
}

#[test]
fn the_shards_have_each_item_once() {
    let shards = ["1/3", "2/3", "3/3"].map(|text| text.parse::<Shard>().unwrap().of(0..7));
    assert_eq!(shards, [vec![0, 3, 6], vec![1, 4], vec![2, 5]]);
    assert!(["0/3", "4/3", "1/0", "2"].iter().all(|text| text.parse::<Shard>().is_err()));
}
