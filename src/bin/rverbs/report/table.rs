//! The table for people. Its columns have fixed widths, so that each row can be printed as soon as it is measured.

use super::row::{Clock, Figures, Path, Row};
use crate::spec::{Kind, Spec, Transport};
use crate::units;

struct Column {
    above: &'static str,
    name: &'static str,
    width: usize,
    cell: String,
}

fn columns(Row { spec, figures: f }: &Row) -> Vec<Column> {
    let column = |above, name, width, cell| Column { above, name, width, cell };
    let time = |above, name, ns: u64| column(above, name, 7, units::nanoseconds(ns as f64));
    let margin = column("", "±", 6, margin(f));
    let throughput = column("", "throughput", 10, units::byte_rate(f.bytes_per_second));
    let rate = column("message", "rate", 8, units::message_rate(f.messages_per_second));
    let mut all = vec![
        column("", "size", 8, units::size(spec.size)),
        column("", "transfers", 9, f.transfers.to_string()),
        column("", "time", 7, units::nanoseconds(f.seconds * 1e9)),
    ];
    match spec.test {
        Kind::Latency => {
            all.extend([time("", "min", f.min_ns), time("", "median", f.median_ns), margin]);
            all.extend([time("", "p99", f.p99_ns), time("", "p99.9", f.p999_ns), time("", "max", f.max_ns)]);
            all.extend([throughput, rate]);
        }
        Kind::Bandwidth => {
            all.extend([throughput, column("", "in bits", 9, units::bit_rate(f.bytes_per_second)), margin, rate]);
            if spec.transport != Transport::Rc {
                all.push(column("", "lost", 7, f.lost.map_or("unknown".into(), |lost| lost.to_string())));
            }
            all.extend([time("latency", "median", f.median_ns), time("latency", "p99", f.p99_ns)]);
        }
    }
    for (end, percent, per_message) in
        [("local", f.cpu_percent, f.cpu_ns_per_message), ("remote", f.remote_cpu_percent, f.remote_cpu_ns_per_message)]
    {
        all.push(column(end, "CPU", end.len(), format!("{percent:.0}%")));
        all.push(column(end, "CPU/msg", 7, units::nanoseconds(per_message)));
    }
    all
}

fn margin(figures: &Figures) -> String {
    let mark = if figures.converged == Some(false) { "*" } else { "" };
    match figures.margin_percent {
        Some(margin @ ..99.95) => format!("{margin:.1}%{mark}"),
        Some(margin) => format!("{margin:.0}%{mark}"),
        None => "-".into(),
    }
}

fn line(row: &Row, text: impl Fn(&Column) -> &str) -> String {
    let cells: Vec<_> = columns(row).iter().map(|column| format!("{:>1$}", text(column), column.width)).collect();
    cells.join("  ")
}

/// The settings that every size of a sweep shares.
pub fn settings(spec: &Spec) -> String {
    let parts = [
        (spec.both, "both directions summed".into()),
        (spec.qps > 1, format!("{} queue pairs", spec.qps)),
        (spec.test == Kind::Bandwidth, format!("depth {}", spec.depth)),
        (spec.batch > 1, format!("batches of {}", spec.batch)),
        (spec.signal > 1, format!("1 in {} signalled", spec.signal)),
        (spec.segments > 1, format!("{} segments", spec.segments)),
        (true, if spec.sleep { "sleeping" } else { "busy polling" }.into()),
        (spec.remote_spin, "server spinning".into()),
        (spec.verify, "every byte verified".into()),
    ];
    parts.into_iter().filter_map(|(shown, part)| shown.then_some(part)).collect::<Vec<String>>().join(", ")
}

/// What stands above the first row.
pub fn heading(path: &Path, first: &Row) -> String {
    let Path { server, connection, device, remote_device, mtu } = path;
    let clock = if first.figures.clock == Clock::Device { "completion timestamps" } else { "the host's clock" };
    let interval = first.figures.confidence_percent.map(|level| format!(" ± is the {level}% confidence interval."));
    format!(
        "{}: {}\n{device} to {remote_device} at {server}, through {connection}, MTU {mtu}\nLatency is {}, by {clock}.{}\n\n{}\n{}",
        first.spec.title(),
        settings(&first.spec),
        first.figures.latency.meaning(),
        interval.unwrap_or_default(),
        line(first, |column| column.above),
        line(first, |column| column.name),
    )
}

pub fn row(row: &Row) -> String {
    let notes = [(row.spec.inline, "  inline"), (row.figures.interrupted, "  interrupted")];
    notes.into_iter().filter(|note| note.0).fold(line(row, |column| &column.cell), |line, note| line + note.1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::row::tests::uniform;
    use crate::spec::tests::PLAIN;

    #[test]
    fn every_cell_fits_under_its_name() {
        for spec in [Spec { transport: Transport::Uc, ..PLAIN }, Spec { test: Kind::Latency, size: 512 << 20, ..PLAIN }]
        {
            let mut row = uniform(spec).0;
            (row.figures.margin_percent, row.figures.converged) = (Some(12.34), Some(false));
            for Column { above, name, width, cell } in columns(&row) {
                assert!([above, name, &cell].iter().all(|text| text.chars().count() <= width), "{name}: {cell}");
            }
            assert!(super::row(&row).contains(" 12.3%* "));
        }
    }
}
