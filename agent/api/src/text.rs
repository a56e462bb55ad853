//! Text on its way to a terminal.

use std::fmt::Display;
use std::io::Write;

use resource_manager::{CpuSet, Memory, Pages};

const MAX_COMMAND_CHARS: usize = 256;

/// Spells out what a terminal would act on, so that a name or a path stays one line of text.
pub fn printable(text: impl Display) -> String {
    let mut safe = String::new();
    for c in text.to_string().chars() {
        if acts(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// The same JSON, with an escape for each character that a terminal would act on and JSON allows.
pub fn printable_json(json: &str) -> String {
    let escape = |c| if acts(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    if json.contains(acts) { json.chars().map(escape).collect() } else { json.to_owned() }
}

/// It is a control character, or it reorders a line.
fn acts(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A long message quotes long input, so it loses its middle and keeps its cause and its remedy.
pub fn clip(text: &str, most: usize) -> String {
    let Some(skipped) = text.chars().count().checked_sub(most).filter(|it| *it > 0) else {
        return text.to_owned();
    };
    let (head, tail) = (text.chars().take(most / 2), text.chars().skip(most / 2 + skipped));
    head.chain("...".chars()).chain(tail).collect()
}

/// As much of a command as is worth showing.
pub fn clip_words(words: impl IntoIterator<Item: AsRef<str>>) -> Vec<String> {
    let (mut kept, mut room) = (Vec::new(), MAX_COMMAND_CHARS);
    for word in words {
        kept.push(word.as_ref().chars().take(room).collect());
        room = room.saturating_sub(word.as_ref().chars().count() + 1);
        if room == 0 {
            break;
        }
    }
    kept
}

/// One word for a shell, or for systemd's `EnvironmentFile=`.
pub fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./,:=@%+".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// Prints one line on stderr, in one write. Nobody listening is no reason to fail a job.
pub fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("holdover: {}\n", printable(message)).as_bytes());
}

/// An I/O error without the "(os error 2)".
pub fn reason(error: &std::io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or(&text).to_owned()
}

/// Joins items with commas.
pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// "1 CPU", "2 CPUs".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// A hold's name and id. One that was given no name is called by its id.
pub fn label(name: &str, id: &str) -> String {
    if name == id { id.to_owned() } else { format!("{name} ({id})") }
}

pub fn cpus(cpus: &CpuSet) -> String {
    format!("{} {cpus}", if cpus.len() == 1 { "CPU" } else { "CPUs" })
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string().replace(".0 ", " ")
}

pub fn memory(pages: Pages, bytes: u64) -> String {
    match pages {
        Pages::Normal => format!("{} of memory", size(bytes)),
        Pages::Huge(each) => format!("{} in hugepages of {}", size(bytes), size(each)),
    }
}

pub fn port(port: impl std::fmt::Display) -> String {
    format!("host port {port}")
}

/// Each amount of memory, and each port.
pub fn load(amounts: &Memory, ports: &[impl std::fmt::Display]) -> impl Iterator<Item = String> {
    amounts.iter().map(|(pages, bytes)| memory(pages, bytes)).chain(ports.iter().map(port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_line_breaks_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é"), "a\\u{1b}[2J\\nb\\u{202e}é");
    }
}
