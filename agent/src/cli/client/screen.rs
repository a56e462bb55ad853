//! Lines for a terminal: colour, wrapping and tables. All text is escaped on its way in.

use std::fmt::Display;
use std::io::{IsTerminal, stdout};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::util::text::printable;

const NARROWEST: usize = 20;
const GAP: usize = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Style {
    #[default]
    Plain,
    Title,
    Dim,
    Live,
    Waiting,
    Draining,
    Bad,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line(Vec<(Style, String)>);

impl Line {
    pub fn of(style: Style, text: impl Display) -> Self {
        Self::default().then(style, text)
    }

    pub fn plain(text: impl Display) -> Self {
        Self::of(Style::Plain, text)
    }

    pub fn then(mut self, style: Style, text: impl Display) -> Self {
        self.0.push((style, printable(text)));
        self
    }

    pub fn join(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    pub fn width(&self) -> usize {
        self.0.iter().map(|(_, text)| text.width()).sum()
    }

    fn pad(self, width: usize) -> Self {
        let missing = width.saturating_sub(self.width());
        self.then(Style::Plain, " ".repeat(missing))
    }

    /// Its first `width` columns, and the rest.
    fn split(self, mut width: usize) -> (Self, Self) {
        let (mut head, mut tail) = (Self::default(), Self::default());
        for (style, mut text) in self.0 {
            let fits = |c: char| {
                width.checked_sub(c.width().unwrap_or(0)).map(|left| width = left).is_some()
            };
            let rest = text.split_off(text.len() - text.trim_start_matches(fits).len());
            if !rest.is_empty() {
                width = 0;
                tail.0.push((style, rest));
            }
            head.0.push((style, text));
        }
        (head, tail)
    }

    fn cut(self, width: usize) -> Self {
        if self.width() <= width {
            self
        } else {
            self.split(width.saturating_sub(2)).0.then(Style::Dim, "..")
        }
    }
}

/// A table's column.
pub struct Column {
    pub title: &'static str,
    /// It can be cut down to this, or not at all if `None`.
    pub least: Option<usize>,
    /// Where even that is too wide, columns are left out from the highest of these down. 0 is never.
    pub spare: u8,
}

#[derive(Clone, Copy)]
pub struct Screen {
    pub width: usize,
    /// Only a terminal has one.
    pub height: Option<usize>,
    pub colour: bool,
}

impl Screen {
    /// Lines for a pipe have no limit, unless `COLUMNS` gives one.
    pub fn of_stdout() -> Self {
        let size = rustix::termios::tcgetwinsize(stdout())
            .ok()
            .filter(|it| it.ws_col > 0 && it.ws_row > 0);
        let var = |name| std::env::var(name).ok().filter(|it| !it.is_empty());
        let asked = var("COLUMNS").and_then(|it| it.trim().parse().ok()).filter(|it| *it > 0);
        Self {
            width: asked.or(size.map(|it| it.ws_col.into())).unwrap_or(usize::MAX).max(NARROWEST),
            height: size.map(|it| it.ws_row.into()),
            colour: is_capable() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty()),
        }
    }

    pub fn text(&self, lines: &[Line]) -> String {
        let piece = |(style, text): &(Style, String)| match code(*style)
            .filter(|_| self.colour && !text.is_empty())
        {
            Some(code) => format!("\x1b[{code}m{text}\x1b[0m"),
            None => text.clone(),
        };
        let line =
            |line: &Line| line.0.iter().map(piece).collect::<String>().trim_end().to_owned() + "\n";
        lines.iter().map(line).collect()
    }

    /// Sets `words` after `lead`, and on as many more lines as it takes, lined up with the first if there is room.
    pub fn flow(&self, lead: Line, words: impl IntoIterator<Item = Line>) -> Vec<Line> {
        let indent = if lead.width() <= self.width / 3 { lead.width() } else { GAP };
        let (mut lines, mut line, mut fresh) = (Vec::new(), lead, true);
        for word in words {
            let gap = usize::from(!fresh);
            if line.width() + gap + word.width() > self.width && line.width() > indent {
                lines.push(std::mem::replace(&mut line, Line::default().pad(indent)));
            } else if !fresh {
                line = line.then(Style::Plain, " ");
            }
            (line, fresh) = (line.join(word), false);
            while line.width() > self.width {
                let (head, tail) = line.split(self.width);
                lines.push(head);
                line = Line::default().pad(indent).join(tail);
            }
        }
        lines.push(line);
        lines
    }

    pub fn wrap(&self, lead: Line, style: Style, text: &str) -> Vec<Line> {
        match Line::of(style, text) {
            whole if lead.width() + whole.width() <= self.width => vec![lead.join(whole)],
            _ => self.flow(lead, text.split(' ').map(|word| Line::of(style, word))),
        }
    }

    /// The titles, and then one line for each row. A column that is empty in every row is left out.
    pub fn table(&self, columns: &[Column], rows: Vec<Vec<Line>>) -> Vec<Line> {
        let widest = |at: usize| rows.iter().map(|row| row[at].width()).max().filter(|it| *it > 0);
        let mut widths: Vec<_> = (0..columns.len())
            .filter_map(|at| Some((at, widest(at)?.max(columns[at].title.len()))))
            .collect();
        let least =
            |&(at, width): &(usize, usize)| columns[at].least.map_or(width, |it| it.min(width));
        let total = |widths: &mut dyn Iterator<Item = usize>| {
            widths.map(|it| it + GAP).sum::<usize>().saturating_sub(GAP)
        };
        while total(&mut widths.iter().map(least)) > self.width {
            let spare = widths.iter().map(|it| it.0).filter(|at| columns[*at].spare > 0);
            let Some(spare) = spare.max_by_key(|at| columns[*at].spare) else { break };
            widths.retain(|it| it.0 != spare);
        }
        while total(&mut widths.iter().map(|it| it.1)) > self.width {
            let Some(widest) =
                widths.iter_mut().filter(|it| it.1 > least(it)).max_by_key(|it| it.1)
            else {
                break;
            };
            widest.1 -= 1;
        }
        let titles = columns.iter().map(|column| Line::of(Style::Title, column.title)).collect();
        let set = |row: Vec<Line>| {
            let cell = |&(at, width): &(usize, usize)| row[at].clone().cut(width).pad(width + GAP);
            widths.iter().map(cell).fold(Line::default(), Line::join).split(self.width).0
        };
        [titles].into_iter().chain(rows).map(set).collect()
    }
}

/// Whether stdout is a terminal that takes escape sequences.
pub fn is_capable() -> bool {
    stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb")
}

fn code(style: Style) -> Option<&'static str> {
    Some(match style {
        Style::Plain => return None,
        Style::Title => "1",
        Style::Dim => "2",
        Style::Live => "32",
        Style::Waiting => "36",
        Style::Draining => "33",
        Style::Bad => "1;31",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn screen(width: usize) -> Screen {
        Screen { width, height: None, colour: false }
    }

    #[test]
    fn columns_line_up_and_give_way_in_turn() {
        let columns = [("A", Some(6), 0), ("B", None, 1), ("C", None, 0)];
        let columns = columns.map(|(title, least, spare)| Column { title, least, spare });
        let rows = [["日本語のなまえ", "0123456789", "x"], ["é", "", "y"]];
        let text = |width| {
            let rows = rows.iter().map(|row| row.map(Line::plain).to_vec()).collect();
            screen(width).text(&screen(width).table(&columns, rows))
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
        for width in NARROWEST..80 {
            let lines = screen(width).wrap(Line::plain("Caveat  "), Style::Plain, text);
            assert!(lines.iter().all(|line| line.width() <= width), "{width}");
            let squeezed = |text: &str| text.replace([' ', '\n'], "");
            assert_eq!(
                squeezed(&screen(width).text(&lines)),
                squeezed(&printable(format!("Caveat {text}")))
            );
        }
    }
}
