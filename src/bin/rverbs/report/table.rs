//! The tables for people: one of speed, and one of what was done and what it cost.

use super::layout::{Column, line, names, wrap};
use super::row::{Clock, Figures, Path, Row};
use crate::spec::{Kind, Spec};
use crate::units;

/// Wide enough to give every size exactly.
fn size(spec: &Spec) -> Column {
    Column::new("", "size", 12, units::size(spec.size))
}

fn speed(Row { spec, figures: f }: &Row) -> Vec<Column> {
    let time = |above, name, ns: u64| Column::new(above, name, 7, units::nanoseconds(ns as f64));
    let margin = Column::new("", "±", 6, margin(f));
    let throughput = Column::new("", "throughput", 10, units::byte_rate(f.bytes_per_second));
    let rate = Column::new("message", "rate", 8, units::message_rate(f.messages_per_second));
    let mut all = vec![size(spec)];
    match spec.test {
        Kind::Latency => {
            all.extend([time("", "min", f.min_ns), time("", "median", f.median_ns), margin]);
            all.extend([time("", "p99", f.p99_ns), time("", "p99.9", f.p999_ns), time("", "max", f.max_ns)]);
            all.extend([throughput, rate]);
        }
        Kind::Bandwidth => {
            all.extend([throughput, Column::new("", "in bits", 9, units::bit_rate(f.bytes_per_second)), margin, rate]);
            if !spec.transport.is_reliable() {
                all.push(Column::new("", "lost", 12, f.lost.map_or("unknown".into(), |lost| lost.to_string())));
            }
            all.extend([time("latency", "median", f.median_ns), time("latency", "p99", f.p99_ns)]);
        }
    }
    all
}

fn work(Row { spec, figures: f }: &Row) -> Vec<Column> {
    let mut all = vec![
        size(spec),
        Column::new("", "transfers", 12, f.transfers.to_string()),
        Column::new("", "time", 7, units::nanoseconds(f.seconds * 1e9)),
    ];
    for (end, percent, per_message) in
        [("local", f.cpu_percent, f.cpu_ns_per_message), ("remote", f.remote_cpu_percent, f.remote_cpu_ns_per_message)]
    {
        all.push(Column::new(end, "CPU", 6, format!("{percent:.0}%")));
        all.push(Column::new(end, "CPU/msg", 7, units::nanoseconds(per_message)));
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

/// What stands above the first row of speed.
pub fn heading(path: &Path, first: &Row) -> String {
    let Path { server, connection, device, remote_device, mtu, data_path, remote_data_path } = path;
    let [here, there] =
        [data_path, remote_data_path].map(|name| name.map(|name| format!(" ({name} path)")).unwrap_or_default());
    let clock = if first.figures.clock == Clock::Device { "completion timestamps" } else { "the host's clock" };
    let interval = first.figures.confidence_percent.map(|level| format!(" ± is the {level}% confidence interval."));
    let sentences = [
        format!("{}: {}", first.spec.title(), settings(&first.spec)),
        format!("{device}{here} to {remote_device}{there} at {server}, through {connection}, MTU {mtu}"),
        format!("Latency is {}, by {clock}.{}", first.figures.latency.meaning(), interval.unwrap_or_default()),
    ];
    format!("{}\n\n{}", sentences.map(|sentence| wrap(&sentence)).join("\n"), names(&speed(first)))
}

/// A row of speed, which is printed as soon as it is measured.
pub fn row(row: &Row) -> String {
    line(&speed(row)) + if row.spec.inline { "  inline" } else { "" }
}

/// The whole second table.
pub fn costs(rows: &[Row]) -> String {
    let cells = |row: &Row| line(&work(row)) + if row.figures.interrupted { "  interrupted" } else { "" };
    let names = rows.first().map(|first| names(&work(first)));
    names.into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::layout::WIDTH;
    use crate::report::row::tests::uniform;
    use crate::spec::Transport;
    use crate::spec::tests::PLAIN;

    const SHAPES: [Spec; 3] =
        [PLAIN, Spec { transport: Transport::Uc, ..PLAIN }, Spec { test: Kind::Latency, ..PLAIN }];

    #[test]
    fn ordinary_figures_are_shown_in_full() {
        for spec in SHAPES {
            let mut shown = uniform(Spec { size: (1 << 30) - 1, ..spec }).0;
            (shown.figures.margin_percent, shown.figures.converged) = (Some(12.34), Some(false));
            let (speed, costs) = (row(&shown), costs(&[shown]));
            assert!(speed.starts_with("1073741823 B ") && speed.contains(" 12.3%* "), "{speed}");
            let cells: Vec<_> = costs.lines().last().unwrap().split("  ").map(str::trim).collect();
            assert!(["10000", "2.00 s", "100%", "25%"].iter().all(|cell| cells.contains(cell)), "{costs}");
        }
    }

    #[test]
    fn any_values_fit_and_stay_aligned() {
        let long = "x".repeat(4000);
        let path = Path {
            server: long.clone(),
            connection: "rdma_cm",
            device: long.clone(),
            remote_device: long,
            mtu: 4096,
            data_path: Some("direct"),
            remote_data_path: Some("provider"),
        };
        let reals = [0.0, 999.5, 1e15, f64::MAX, f64::MIN, f64::INFINITY, f64::NAN];
        for (spec, (real, whole)) in SHAPES.into_iter().flat_map(|spec| {
            reals.into_iter().zip([u64::MAX, 0, 999_999_999_999_999].into_iter().cycle()).map(move |both| (spec, both))
        }) {
            let mut shown = uniform(spec).0;
            let (s, f) = (&mut shown.spec, &mut shown.figures);
            [s.inline, s.both, s.remote_spin, s.verify, f.interrupted] = [true; 5];
            [s.qps, s.depth, s.batch, s.signal, s.segments] = [u32::MAX; 5];
            [s.size, f.transfers, f.min_ns, f.median_ns, f.p99_ns, f.p999_ns, f.max_ns] = [whole; 7];
            [f.seconds, f.bytes_per_second, f.messages_per_second, f.cpu_percent] = [real; 4];
            [f.cpu_ns_per_message, f.remote_cpu_percent, f.remote_cpu_ns_per_message] = [real; 3];
            (f.lost, f.converged) = (Some(whole), Some(false));
            [f.margin_percent, f.confidence_percent] = [Some(real); 2];
            for columns in [speed(&shown), work(&shown)] {
                let table = format!("{}\n{}", names(&columns), line(&columns));
                let widths: Vec<_> = table.lines().map(|line| line.chars().count()).collect();
                assert_eq!(widths, [widths[0]; 3], "{table}");
            }
            let all = [heading(&path, &shown), row(&shown), costs(&[shown])].join("\n");
            assert!(all.lines().all(|line| line.chars().count() <= WIDTH), "{all}");
            assert!(all.matches('x').count() >= 3 * 4000, "a long name is wrapped, not cut");
        }
    }
}
