//! Turns, and the table of their times.

use std::time::Duration;

/// One turn of a contender, given a label for its files.
pub type Turn<'a> = Box<dyn FnMut(&str) -> Duration + 'a>;

/// In milliseconds.
pub struct Row {
    pub name: String,
    pub median: f64,
    pub p99: f64,
}

pub fn rounds() -> usize {
    std::env::var("ROUNDS").map_or(200, |text| text.parse().unwrap())
}

pub fn case<'a>(name: &str, turn: impl FnMut(&str) -> Duration + 'a) -> (String, Turn<'a>) {
    (name.to_owned(), Box::new(turn))
}

/// Prints each contender's times, and their ratios to the first one's.
pub fn compare(title: &str, rounds: usize, mut cases: Vec<(String, Turn)>) -> Vec<Row> {
    let mut times = vec![Vec::new(); cases.len()];
    for round in 0..rounds {
        for (index, (_, turn)) in cases.iter_mut().enumerate() {
            times[index].push(turn(&format!("{round}-{index}")));
        }
    }
    let row = |((name, _), mut times): ((String, _), Vec<Duration>)| {
        times.sort();
        let at = |share: usize| times[(rounds * share).div_ceil(100) - 1].as_secs_f64() * 1e3;
        Row { name, median: at(50), p99: at(99) }
    };
    let rows: Vec<_> = cases.into_iter().zip(times).map(row).collect();
    let tail = if rounds < 100 { "most ms" } else { "p99 ms" };
    println!(
        "\n{title}, {rounds} rounds\n{:36} {:>10} {:>8} {:>10} {:>8}",
        "", "median ms", "ratio", tail, "ratio"
    );
    for Row { name, median, p99 } in &rows {
        let (middle, tail) = (median / rows[0].median, p99 / rows[0].p99);
        println!("{name:36} {median:10.3} {middle:8.3} {p99:10.3} {tail:8.3}");
    }
    rows
}
