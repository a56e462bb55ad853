//! The CPUs by NUMA node and core, with a letter for each holder.

use std::collections::BTreeMap;

use resource_manager::CpuSet;

use super::hold::style;
use super::screen::{BAD, DIM, Line, Screen};
use crate::v1::{Cpus, Hold, Stage};

const LEGEND: [&str; 5] =
    ["first CPU[threads]:", "A held,", "a draining,", ". free,", "- not in the pool"];

/// The letter of each hold that has CPUs, by its id. Holds after Z share `#`.
pub type Letters<'a> = BTreeMap<&'a str, Line>;

/// A draining hold's letter is in lower case, so that it shows without colour.
pub fn letters(holds: &[Hold]) -> Letters<'_> {
    let holders = holds.iter().filter(|hold| !hold.cpus.is_empty());
    let mut letters = Letters::new();
    for (hold, letter) in holders.zip(('A'..='Z').chain(std::iter::repeat('#'))) {
        let letter = match (hold.stage(), letter) {
            (Stage::Unspecified, _) => letter,
            (_, '#') => '~',
            _ => letter.to_ascii_lowercase(),
        };
        letters.insert(&hold.id, Line::of(style(hold), letter));
    }
    letters
}

/// `title` formats a text for the left margin.
pub fn draw(screen: &Screen, cpus: &Cpus, all: &[Hold], title: impl Fn(&str) -> Line) -> Vec<Line> {
    let parse = |list: &str| list.parse::<CpuSet>().unwrap_or_default();
    let pool = &parse(&cpus.pool) | &parse(&cpus.isolated_pool);
    let letters = letters(all);
    let mut symbols: BTreeMap<_, _> = pool.iter().map(|cpu| (cpu, Line::plain('.'))).collect();
    for hold in all {
        symbols.extend(parse(&hold.cpus).iter().map(|cpu| (cpu, letters[&*hold.id].clone())));
    }
    let digits = parse(&cpus.online).iter().last().unwrap_or(0).to_string().len();
    let mut nodes = BTreeMap::<u32, Vec<Line>>::new();
    for core in &cpus.cores {
        let threads = parse(&core.cpus);
        let mut cell = Line::of(DIM, format!("{:digits$}[", threads.iter().next().unwrap_or(0)));
        for cpu in threads.iter() {
            cell = cell.join(symbols.remove(&cpu).unwrap_or(Line::of(DIM, '-')));
        }
        nodes.entry(core.numa).or_default().push(cell.join(Line::of(DIM, ']')));
    }

    let mut lines = Vec::new();
    for (node, cells) in nodes {
        lines.extend(screen.wrap_words(title(&format!("NUMA {node}")), cells));
    }
    if !lines.is_empty() {
        lines.extend(screen.wrap_words(title(""), LEGEND.map(|text| Line::of(DIM, text))));
    }
    let offline = &pool - &parse(&cpus.online);
    if !offline.is_empty() {
        lines.extend(screen.wrap(title("Offline"), BAD, &offline.to_string()));
    }
    lines
}
