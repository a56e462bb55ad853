//! A bar for each median, and a tick for each p99.

use crate::stats::Row;

const LEFT: f64 = 230.0;
const WIDTH: f64 = 360.0;

pub fn svg(rows: &[Row]) -> String {
    let scale = WIDTH / rows.iter().map(|row| row.p99).fold(0.0, f64::max);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-weight="bold">From the holder's last instruction to the successor's first: median (bar) and p99 (tick)</text>
"##,
        46 + 28 * rows.len()
    );
    for (index, Row { name, median, p99 }) in rows.iter().enumerate() {
        let (top, bar, tick) = (38 + 28 * index, median * scale, LEFT + p99 * scale);
        let (base, fill) =
            (top + 14, if name.starts_with("holdover") { "#2b6cb0" } else { "#a0aec0" });
        svg += &format!(
            r##"<text x="12" y="{base}">{name}</text><rect x="{LEFT}" y="{top}" width="{bar:.0}" height="18" fill="{fill}"/>
<rect x="{tick:.0}" y="{top}" width="2" height="18"/><text x="{:.0}" y="{base}">{median:.2} ms, p99 {p99:.2}</text>
"##,
            LEFT + WIDTH + 14.0
        );
    }
    svg + "</svg>\n"
}
