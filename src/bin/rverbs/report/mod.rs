//! Results, as tables, JSON, CSV, histograms and a plot. Only results go to standard output.

mod histogram;
mod layout;
mod plot;
mod row;
mod table;

use std::fs::File;
use std::io::{Write, stdout};

use anyhow::{Context, Result};
use serde::Serialize;

pub use self::layout::wrap;
pub use self::row::{Clock, Path, Row};
use crate::args::OutputArgs;
use crate::tally::Times;
use crate::{output, units};

pub struct Report<'a> {
    output: &'a OutputArgs,
    path: Path,
    rows: Vec<Row>,
    histograms: String,
}

#[derive(Serialize)]
struct Version {
    schema: u32,
}

#[derive(Serialize)]
struct Document<'a> {
    schema: u32,
    #[serde(flatten)]
    path: &'a Path,
    results: &'a [Row],
}

impl<'a> Report<'a> {
    /// Fails now, and not after the sweep, if the plot cannot be written.
    pub fn new(output: &'a OutputArgs, path: Path) -> Result<Self> {
        if let Some(file) = &output.plot {
            let existed = file.exists();
            File::options()
                .append(true)
                .create(true)
                .open(file)
                .with_context(|| format!("cannot write {}", file.display()))?;
            if !existed {
                std::fs::remove_file(file)?;
            }
        }
        Ok(Self { output, path, rows: Vec::new(), histograms: String::new() })
    }

    pub fn add(&mut self, row: Row, times: &Times) -> Result<()> {
        let (mut out, first) = (stdout().lock(), self.rows.is_empty());
        if self.output.csv {
            let mut csv = csv::WriterBuilder::new().has_headers(first).from_writer(Vec::new());
            csv.serialize((Version { schema: row::SCHEMA }, &self.path, &row.spec, &row.figures))?;
            out.write_all(&csv.into_inner()?)?;
        } else if !self.output.json {
            if first {
                writeln!(out, "{}", table::heading(&self.path, &row))?;
            }
            writeln!(out, "{}", table::row(&row))?;
        }
        if self.output.histogram {
            let (size, meaning) = (units::size(row.spec.size), row.figures.latency.meaning());
            self.histograms += &format!("\n{size}: {meaning}\n{}", histogram::draw(times));
        }
        self.rows.push(row);
        Ok(())
    }

    /// Writes what had to wait for the last row.
    pub fn finish(self) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let mut out = stdout().lock();
        if self.output.json {
            let document = Document { schema: row::SCHEMA, path: &self.path, results: &self.rows };
            writeln!(out, "{}", serde_json::to_string_pretty(&document)?)?;
        } else if !self.output.csv {
            writeln!(out, "\n{}", table::costs(&self.rows))?;
        }
        write!(out, "{}", self.histograms)?;
        let unsure = self.rows.iter().filter(|row| row.figures.converged == Some(false) && !row.figures.interrupted);
        let sizes: Vec<_> = unsure.map(|row| units::size(row.spec.size)).collect();
        if !sizes.is_empty() {
            let note = format!(
                "* The confidence asked for was not reached at {}. Allow more --runs, or pin the ends with --cpu and --remote-cpu.",
                sizes.join(", ")
            );
            output::note(format_args!("\n{}", layout::wrap(&note)));
        }
        if let Some(file) = &self.output.plot {
            std::fs::write(file, plot::svg(&self.path, &self.rows)?)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(())
    }
}
