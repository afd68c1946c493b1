//! A sweep as SVG: what was measured on top, and what it cost below.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::row::{Figures, Path, Row};
use super::table;
use crate::spec::Kind;
use crate::units;

const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(60, 60, 60);
const GRID: RGBColor = RGBColor(230, 230, 230);
/// From the Okabe-Ito palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];

type Line = (&'static str, fn(&Figures) -> f64);

struct Panel<'a> {
    name: &'a str,
    unit: fn(f64) -> String,
    logarithmic: bool,
    /// Whether the first line has error bars.
    margins: bool,
    lines: &'a [Line],
}

/// `rows` is not empty.
pub fn svg(path: &Path, rows: &[Row]) -> Result<String> {
    let mut rows = rows.to_vec();
    rows.sort_by_key(|row| row.spec.size);
    let Row { spec, figures } = &rows[0];
    let latency = format!("latency ({})", figures.latency.meaning());
    let times = Panel { name: &latency, unit: units::nanoseconds, logarithmic: true, margins: true, lines: &[] };
    let main = match spec.test {
        Kind::Latency => Panel {
            lines: &[
                ("median", |f| f.median_ns as f64),
                ("p99", |f| f.p99_ns as f64),
                ("minimum", |f| f.min_ns as f64),
            ],
            ..times
        },
        Kind::Bandwidth => Panel {
            name: "throughput",
            unit: units::byte_rate,
            logarithmic: false,
            margins: true,
            lines: &[("throughput", |f| f.bytes_per_second)],
        },
    };
    let cost = Panel {
        name: "CPU per message",
        margins: false,
        lines: &[("local", |f| f.cpu_ns_per_message), ("remote", |f| f.remote_cpu_ns_per_message)],
        ..times
    };

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (860, 640)).into_drawing_area();
        page.fill(&WHITE)?;
        let title = format!("{}, {} to {}", spec.title(), path.device, path.remote_device);
        let bars = figures.confidence_percent.map(|level| format!("; bars are {level}% confidence intervals"));
        page.draw_text(&title, &(FONT, 24).into_font().color(&BLACK), (20, 14))?;
        page.draw_text(
            &(table::settings(spec) + &bars.unwrap_or_default()),
            &(FONT, 16).into_font().color(&INK),
            (20, 42),
        )?;
        let (top, bottom) = page.margin(66, 4, 10, 30).split_vertically(335);
        main.draw(&top, &rows)?;
        cost.draw(&bottom, &rows)?;
        page.present()?;
    }
    Ok(svg)
}

impl Panel<'_> {
    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>, rows: &[Row]) -> Result<()> {
        let scale = |value: f64| if self.logarithmic { value.max(1.0).log10() } else { value.max(0.0) };
        let x = |row: &Row| (row.spec.size as f64).log2();
        let bar = |row: &Row| {
            let margin = row.figures.margin_percent.filter(|_| self.margins)? / 100.0;
            Some([1.0 - margin.min(0.9), 1.0, 1.0 + margin].map(|factor| scale(self.lines[0].1(&row.figures) * factor)))
        };
        let values = rows.iter().flat_map(|row| self.lines.iter().map(|line| scale(line.1(&row.figures))));
        let values = values.chain(rows.iter().filter_map(bar).flatten());
        let (low, high) = values.fold((f64::MAX, 0.0f64), |(low, high), value| (low.min(value), high.max(value)));
        let heights =
            if self.logarithmic { (low - 0.1).floor()..(high + 0.1).ceil() } else { 0.0..(high * 1.05).max(1.0) };
        let widths = x(&rows[0]).floor() - 0.3..x(&rows[rows.len() - 1]).ceil() + 0.3;

        // Logarithmic axes are drawn as their exponents, and only whole ones get a label.
        let whole = |at: f64, label: String| if (at - at.round()).abs() < 1e-6 { label } else { String::new() };
        let (across, up) = ((widths.end - widths.start) as usize + 1, (heights.end - heights.start) as usize + 1);
        let (legend, area) = area.split_vertically(if self.lines.len() > 1 { 22 } else { 6 });
        let mut chart =
            ChartBuilder::on(&area).x_label_area_size(44).y_label_area_size(96).build_cartesian_2d(widths, heights)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .axis_style(INK)
            .label_style((FONT, 15).into_font().color(&INK))
            .x_labels(across.min(14))
            .y_labels(if self.logarithmic { up } else { 8 })
            .x_label_formatter(&|&at| whole(at, units::size(at.round().exp2() as u64)))
            .y_label_formatter(&|&at| {
                if self.logarithmic { whole(at, (self.unit)(10f64.powf(at))) } else { (self.unit)(at) }
            })
            .x_desc(if self.margins { "" } else { "message size" })
            .y_desc(self.name)
            .draw()?;
        for ((&(name, value), colour), left) in self.lines.iter().zip(COLOURS).zip((110..).step_by(110)) {
            let points = rows.iter().map(|row| (x(row), scale(value(&row.figures))));
            let pen = colour.filled().stroke_width(2);
            chart.draw_series(LineSeries::new(points, pen).point_size(3))?;
            // The legend stands above the chart, where it can hide no point.
            if self.lines.len() > 1 {
                legend.draw(&PathElement::new([(left, 10), (left + 20, 10)], pen))?;
                legend.draw_text(name, &(FONT, 15).into_font().color(&INK), (left + 26, 4))?;
            }
        }
        chart.draw_series(rows.iter().filter_map(|row| {
            bar(row).map(|[low, middle, high]| ErrorBar::new_vertical(x(row), low, middle, high, COLOURS[0], 7))
        }))?;
        Ok(())
    }
}
