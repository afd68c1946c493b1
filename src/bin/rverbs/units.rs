//! Numbers and foreign text, for people to read.

/// Three significant digits, or all of the whole part.
fn digits(value: f64) -> String {
    let decimals = match value {
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= 1000.0;
        unit += 1;
    }
    format!("{} {}", digits(value), units[unit])
}

/// An exact size, in the largest binary unit that divides it.
pub fn size(bytes: u64) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(3) };
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize])
}

pub fn nanoseconds(time: f64) -> String {
    scaled(time, &["ns", "µs", "ms", "s"])
}

pub fn byte_rate(per_second: f64) -> String {
    scaled(per_second, &["B/s", "kB/s", "MB/s", "GB/s"])
}

pub fn bit_rate(bytes_per_second: f64) -> String {
    scaled(8.0 * bytes_per_second, &["b/s", "kb/s", "Mb/s", "Gb/s"])
}

pub fn message_rate(per_second: f64) -> String {
    scaled(per_second, &["/s", "k/s", "M/s"])
}

/// A peer's text, cut to 400 characters, with whatever could drive a terminal spelled out.
pub fn printable(text: &str) -> String {
    let spell = |c: char| if matches!(c, '"' | '\'' | '\\') { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().take(400).map(spell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_get_three_digits_and_a_unit() {
        assert_eq!(nanoseconds(850.0), "850 ns");
        assert_eq!(nanoseconds(999.7), "1.00 µs");
        assert_eq!(nanoseconds(12_340_000.0), "12.3 ms");
        assert_eq!(nanoseconds(7.2e12), "7200 s");
        assert_eq!(byte_rate(12.5e9), "12.5 GB/s");
        assert_eq!(bit_rate(12.5e9), "100 Gb/s");
        assert_eq!(message_rate(9_999.0), "10.0 k/s");
    }

    #[test]
    fn sizes_are_exact() {
        assert_eq!(
            [0, 1000, 1024, 1536, 3 << 20, 1 << 40].map(size),
            ["0 B", "1000 B", "1 KiB", "1536 B", "3 MiB", "1024 GiB"]
        );
    }

    #[test]
    fn a_peer_cannot_drive_the_terminal() {
        assert_eq!(printable("5 µs \"a\"\x1b[2J\r\n\u{9b}\u{202e}"), r#"5 µs "a"\u{1b}[2J\r\n\u{9b}\u{202e}"#);
        assert_eq!(printable(&"x".repeat(9000)).len(), 400);
    }
}
