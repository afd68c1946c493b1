//! Keeping text within a terminal. Columns have fixed widths, so that a row can be printed before the next is known.

/// No line is longer.
pub const WIDTH: usize = 100;

pub struct Column {
    above: &'static str,
    name: &'static str,
    width: usize,
    cell: String,
}

impl Column {
    /// `cell` is a word, or a number and its unit.
    pub fn new(above: &'static str, name: &'static str, width: usize, cell: String) -> Self {
        Self { above, name, width, cell: fit(cell, width) }
    }
}

/// Writes a number that is too long with an exponent, and with as many digits as there is room for.
fn fit(cell: String, width: usize) -> String {
    let fits = |text: &String| text.chars().count() <= width;
    if fits(&cell) {
        return cell;
    }
    let (number, unit) = cell.split_at(cell.find(|c| !matches!(c, '0'..='9' | '.' | '-')).unwrap_or(cell.len()));
    let shorten = |number: f64| (0..=2).rev().map(|digits| format!("{number:.digits$e}{unit}")).find(fits);
    number.parse().ok().and_then(shorten).unwrap_or_else(|| "#".repeat(width))
}

fn join(columns: &[Column], text: impl Fn(&Column) -> &str) -> String {
    columns.iter().map(|column| format!("{:>1$}", text(column), column.width)).collect::<Vec<_>>().join("  ")
}

/// The two lines above a table's rows.
pub fn names(columns: &[Column]) -> String {
    format!("{}\n{}", join(columns, |column| column.above), join(columns, |column| column.name))
}

pub fn line(columns: &[Column]) -> String {
    join(columns, |column| &column.cell)
}

/// Breaks a sentence at spaces, and a word only if no line could hold it.
pub fn wrap(mut text: &str) -> String {
    let mut lines = Vec::new();
    while let Some((limit, first_over)) = text.char_indices().nth(WIDTH) {
        let (line, rest) = text[..limit + first_over.len_utf8()]
            .rfind(' ')
            .map_or_else(|| text.split_at(limit), |space| (&text[..space], &text[space + 1..]));
        lines.push(line);
        text = rest;
    }
    lines.push(text);
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_number_keeps_its_magnitude_and_its_unit() {
        for (cell, width, shown) in [
            ("7200 s", 7, "7200 s"),
            ("1234567 s", 7, "1.2e6 s"),
            ("18446744073709551615", 12, "1.84e19"),
            ("31000%*", 6, "3e4%*"),
            ("-31000000000%", 5, "#####"),
        ] {
            assert_eq!(fit(cell.into(), width), shown);
        }
    }

    #[test]
    fn a_sentence_breaks_at_its_last_space_that_fits() {
        let word = "µ".repeat(WIDTH - 2);
        assert_eq!(wrap(&format!("{word} a")), format!("{word} a"));
        assert_eq!(wrap(&format!("{word} a b")), format!("{word} a\nb"));
        assert_eq!(wrap(&format!("{word}abc")), format!("{word}ab\nc"));
    }
}
