//! Escaping and formatting of text for a terminal.

use std::fmt::Display;
use std::io::Write;

use resource_manager::{CpuSet, Memory, Pages};

const MAX_COMMAND_CHARS: usize = 256;

/// Escapes control characters, so that a name or a path stays one line of text.
pub fn printable(text: impl Display) -> String {
    escape_controls(&text.to_string(), |c| c.escape_default().to_string())
}

/// Escapes the control characters that JSON allows unescaped.
pub fn printable_json(json: &str) -> String {
    escape_controls(json, |c| format!("\\u{:04x}", u32::from(c)))
}

fn escape_controls(text: &str, escape: fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control(c) { safe += &escape(c) } else { safe.push(c) }
    }
    safe
}

/// Includes Unicode's line separators and bidirectional controls, which reorder a line.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Cuts out the middle of a long message, which is quoted input, and keeps its cause and remedy.
pub fn clip(text: &str, most: usize) -> String {
    let skipped = text.chars().count().saturating_sub(most);
    if skipped == 0 {
        return text.to_owned();
    }
    let (head, tail) = (text.chars().take(most / 2), text.chars().skip(most / 2 + skipped));
    head.chain("...".chars()).chain(tail).collect()
}

/// The first 256 characters of a command.
pub fn clip_words(words: impl IntoIterator<Item: AsRef<str>>) -> Vec<String> {
    let mut kept = Vec::new();
    let mut room = MAX_COMMAND_CHARS;
    for word in words {
        kept.push(word.as_ref().chars().take(room).collect());
        room = room.saturating_sub(word.as_ref().chars().count() + 1);
        if room == 0 {
            break;
        }
    }
    kept
}

/// Quotes a word for a shell, or for systemd's `EnvironmentFile=`.
pub fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./,:=@%+".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Prints one line on stderr, in one write. A closed stderr must not fail a job, so errors are ignored.
pub fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("holdover: {}\n", printable(message)).as_bytes());
}

/// An I/O error without the "(os error 2)".
pub fn reason(error: &std::io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or(&text).to_owned()
}

pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// "1 CPU", "2 CPUs".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// A hold's name and id. An unnamed hold's name is its id, which is then shown once.
pub fn label(name: &str, id: &str) -> String {
    if name == id { id.to_owned() } else { format!("{name} ({id})") }
}

/// "CPU 2", "CPUs 2-3".
pub fn cpus(cpus: &CpuSet) -> String {
    format!("{} {cpus}", if cpus.len() == 1 { "CPU" } else { "CPUs" })
}

/// "8 GiB".
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string().replace(".0 ", " ")
}

/// "8 GiB of memory", "1 GiB in hugepages of 2 MiB".
pub fn memory(pages: Pages, bytes: u64) -> String {
    match pages {
        Pages::Normal => format!("{} of memory", size(bytes)),
        Pages::Huge(each) => format!("{} in hugepages of {}", size(bytes), size(each)),
    }
}

/// "host port 8080/TCP".
pub fn port(port: impl Display) -> String {
    format!("host port {port}")
}

/// Describes each amount of memory, and then each port.
pub fn load(amounts: &Memory, ports: &[impl Display]) -> impl Iterator<Item = String> {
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
