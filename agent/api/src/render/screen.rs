//! Lines for a terminal: colour, wrapping and tables.

use std::fmt::Display;

use anstyle::{AnsiColor, Style};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::text::printable;

const MIN_WIDTH: usize = 20;
const GAP: usize = 2;

pub const PLAIN: Style = Style::new();
pub const TITLE: Style = Style::new().bold();
/// The style of hints and legends.
pub const DIM: Style = Style::new().dimmed();
pub const LIVE: Style = AnsiColor::Green.on_default();
pub const WAITING: Style = AnsiColor::Cyan.on_default();
pub const DRAINING: Style = AnsiColor::Yellow.on_default();
/// The style of errors and stuck holds.
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// One line of styled text. Control characters are escaped when it is made.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line(Vec<(Style, String)>);

impl Line {
    pub fn of(style: Style, text: impl Display) -> Self {
        Self(vec![(style, printable(text))])
    }

    pub fn plain(text: impl Display) -> Self {
        Self::of(PLAIN, text)
    }

    pub(super) fn join(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    fn width(&self) -> usize {
        self.0.iter().map(|(_, text)| text.width()).sum()
    }

    fn spaces(count: usize) -> Self {
        Self::plain(" ".repeat(count))
    }

    /// The first `width` columns, and the rest.
    fn split(self, width: usize) -> (Self, Self) {
        let (mut head, mut tail) = (Self::default(), Self::default());
        let mut used = 0;
        for (style, text) in self.0 {
            let rest = text.trim_start_matches(|c: char| {
                used += c.width().unwrap_or(0);
                used <= width
            });
            head.0.push((style, text[..text.len() - rest.len()].to_owned()));
            tail.0.push((style, rest.to_owned()));
        }
        (head, tail)
    }

    /// Cuts or pads the line to `width`, and adds the gap between columns.
    fn into_cell(mut self, width: usize) -> Self {
        if self.width() > width {
            self = self.split(width.saturating_sub(2)).0.join(Self::of(DIM, ".."));
        }
        let padding = Self::spaces((width + GAP).saturating_sub(self.width()));
        self.join(padding)
    }
}

pub struct Column<'a> {
    pub title: &'a str,
    /// With `None`, the column is never cut.
    pub min_width: Option<usize>,
    /// If cutting is not enough, the highest is dropped first. 0 is never dropped.
    pub drop_order: u8,
}

/// What lines are laid out for.
#[derive(Clone, Copy, Debug)]
pub struct Screen {
    width: usize,
    colour: bool,
}

impl Screen {
    /// A screen of `width` columns, but at least 20. With `usize::MAX`, no line is wrapped.
    pub fn new(width: usize, colour: bool) -> Self {
        Self { width: width.max(MIN_WIDTH), colour }
    }

    /// Whether it has an edge, unlike a pipe.
    pub fn is_limited(&self) -> bool {
        self.width < usize::MAX
    }

    pub fn text(&self, lines: &[Line]) -> String {
        let paint = |(style, text): &(Style, String)| {
            let style = if self.colour && !text.is_empty() { *style } else { PLAIN };
            format!("{style}{text}{style:#}")
        };
        let painted = lines.iter().map(|line| String::from_iter(line.0.iter().map(paint)));
        painted.map(|line| format!("{}\n", line.trim_end())).collect()
    }

    /// Puts `text` after `prefix`, on as many lines as it needs.
    pub fn wrap(&self, prefix: Line, style: Style, text: &str) -> Vec<Line> {
        match Line::of(style, text) {
            whole if prefix.width() + whole.width() <= self.width => vec![prefix.join(whole)],
            _ => self.wrap_words(prefix, text.split(' ').map(|word| Line::of(style, word))),
        }
    }

    /// Later lines are indented to the end of `start`, unless that would leave too little room.
    pub(super) fn wrap_words(&self, start: Line, all: impl IntoIterator<Item = Line>) -> Vec<Line> {
        let indent = if start.width() <= self.width / 3 { start.width() } else { GAP };
        let mut lines = Vec::new();
        let mut line = start;
        for (index, word) in all.into_iter().enumerate() {
            let gap = usize::from(index > 0);
            if line.width() + gap + word.width() > self.width && line.width() > indent {
                lines.push(line);
                line = Line::spaces(indent).join(word);
            } else {
                line = line.join(Line::spaces(gap)).join(word);
            }
            while line.width() > self.width {
                let (head, tail) = line.split(self.width);
                lines.push(head);
                line = Line::spaces(indent).join(tail);
            }
        }
        lines.push(line);
        lines
    }

    /// The titles, and one line for each row. A column that is empty in every row is dropped.
    // `comfy-table` cannot drop columns by priority to fit a narrow screen.
    pub fn table(&self, columns: &[Column], rows: &[Vec<Line>]) -> Vec<Line> {
        if rows.is_empty() {
            return Vec::new();
        }
        let widest = |i: usize| rows.iter().map(|row| row[i].width()).max().unwrap_or(0);
        let full_width = |i: usize| widest(i).max(columns[i].title.len());
        let min_width = |i: usize| full_width(i).min(columns[i].min_width.unwrap_or(usize::MAX));
        let mut shown: Vec<_> = (0..columns.len()).filter(|&i| widest(i) > 0).collect();
        let mut widths: Vec<_> = (0..columns.len()).map(full_width).collect();
        let min: Vec<_> = (0..columns.len()).map(min_width).collect();
        let overflows = |shown: &[usize], widths: &[usize]| {
            shown.iter().map(|&i| widths[i] + GAP).sum::<usize>().saturating_sub(GAP) > self.width
        };
        while overflows(&shown, &min)
            && let Some(&dropped) = shown.iter().max_by_key(|&&i| columns[i].drop_order)
            && columns[dropped].drop_order > 0
        {
            shown.retain(|&i| i != dropped);
        }
        while overflows(&shown, &widths)
            && let Some(&cut) =
                shown.iter().filter(|&&i| widths[i] > min[i]).max_by_key(|&&i| widths[i])
        {
            widths[cut] -= 1;
        }
        let titles: Vec<_> = columns.iter().map(|column| Line::of(TITLE, column.title)).collect();
        let lay_out = |row: &Vec<Line>| {
            let cells = shown.iter().map(|&i| row[i].clone().into_cell(widths[i]));
            cells.fold(Line::default(), Line::join).split(self.width).0
        };
        std::iter::once(&titles).chain(rows).map(lay_out).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn screen(width: usize) -> Screen {
        Screen::new(width, false)
    }

    #[test]
    fn columns_line_up_and_are_cut_and_then_dropped() {
        let columns = [("A", Some(6), 0), ("B", None, 1), ("C", None, 0)];
        let columns =
            columns.map(|(title, min_width, drop_order)| Column { title, min_width, drop_order });
        let rows = [["日本語のなまえ", "0123456789", "x"], ["é", "", "y"]];
        let text = |width| {
            let rows: Vec<_> = rows.iter().map(|row| row.map(Line::plain).to_vec()).collect();
            screen(width).text(&screen(width).table(&columns, &rows))
        };
        assert_eq!(
            text(80),
            "A               B           C\n日本語のなまえ  0123456789  x\né                           y\n"
        );
        assert_eq!(
            text(22),
            "A        B           C\n日本..   0123456789  x\né                    y\n"
        );
        assert_eq!(text(20), "A               C\n日本語のなまえ  x\né               y\n");
    }

    #[test]
    fn wrapping_loses_nothing_and_never_passes_the_edge() {
        let text = "a /very/long/path/日本語/that/has/no/space/at/all and more words \x1b[2J";
        for width in MIN_WIDTH..80 {
            let lines = screen(width).wrap(Line::plain("Caveat  "), PLAIN, text);
            assert!(lines.iter().all(|line| line.width() <= width), "{width}");
            let squeezed = |text: &str| text.replace([' ', '\n'], "");
            assert_eq!(
                squeezed(&screen(width).text(&lines)),
                squeezed(&printable(format!("Caveat {text}")))
            );
        }
    }
}
