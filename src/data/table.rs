//! CSV files, as programs and spreadsheets save them.

use crate::{Error, Result, Tensor, io::blame};
use regex_lite::Regex;
use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];
/// The rows by which the delimiter is chosen.
const SAMPLED_ROWS: usize = 200;

/// For a decimal point and for a decimal comma: a number, whose digits may be in groups of three.
static NUMBERS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [(r"\.", ","), (",", r"\.")].map(|(mark, other)| {
        let whole = format!("(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other} '’\u{a0}\u{202f}][0-9]{{3}})+)");
        Regex::new(&format!("^[-+−]?(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?$"))
            .expect("it is valid")
    })
});

/// What [`Table::open_with`] is told in place of finding it out.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TableOptions {
    delimiter: Option<u8>,
    decimal_comma: Option<bool>,
    header_line: Option<u64>,
    names: Option<Vec<String>>,
    missing: Option<f64>,
}

impl TableOptions {
    /// All is found out from the file.
    pub fn new() -> TableOptions {
        TableOptions::default()
    }

    /// What parts the cells, such as `b';'`.
    pub fn delimiter(self, delimiter: u8) -> TableOptions {
        TableOptions { delimiter: Some(delimiter), ..self }
    }

    /// Whether `1,5` is one and a half.
    pub fn decimal_comma(self, decimal_comma: bool) -> TableOptions {
        TableOptions { decimal_comma: Some(decimal_comma), ..self }
    }

    /// The line that has the columns' names, counted from one.
    pub fn header_line(self, line: u64) -> TableOptions {
        TableOptions { header_line: Some(line), ..self }
    }

    /// The columns' names, for a file that has none.
    pub fn names(self, names: &[&str]) -> TableOptions {
        TableOptions { names: Some(names.iter().map(|&name| name.to_owned()).collect()), ..self }
    }

    /// The number for a cell that is empty or says `NA`, `N/A`, `NaN` or `null`. Without one, such a cell is an error.
    pub fn missing(self, number: f64) -> TableOptions {
        TableOptions { missing: Some(number), ..self }
    }
}

/// A row's cells, and the line that it starts on.
type Row = (u64, Vec<String>);

/// A CSV file in memory, whose columns become tensors.
///
/// It may be UTF-8, or UTF-16 with a byte-order mark, and may have commas, semicolons, tabs or bars, a title above its header,
/// empty rows, and decimal commas. What could be read in two ways is an error that names its line.
pub struct Table {
    path: PathBuf,
    names: Vec<String>,
    rows: Vec<Row>,
    /// Whether its numbers have decimal commas, if that is clear.
    decimal_comma: Option<bool>,
    missing: Option<f64>,
}

/// The rows that have any text, without the spaces around their cells.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let reader =
        csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // The reader puts a row's start before the empty lines above it.
    let line = |at: &csv::Position| {
        at.line()
            + text[at.byte() as usize..]
                .bytes()
                .take_while(|byte| b"\r\n".contains(byte))
                .filter(|&byte| byte == b'\n')
                .count() as u64
    };
    let row = move |record: csv::StringRecord| {
        (record.position().map_or(0, line), Vec::from_iter(record.iter().map(|cell| cell.trim().to_owned())))
    };
    reader.into_records().flatten().map(row).filter(|(_, cells)| filled(cells) > 0)
}

fn filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.is_empty()).count()
}

/// Without the empty cells at its end.
fn width(cells: &[String]) -> usize {
    cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
}

/// The most common, or the greatest of those, and how often it comes.
fn commonest(numbers: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    numbers.for_each(|number| *counts.entry(number).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(number, count)| (count, number)).unwrap_or((0, 0))
}

fn number(cell: &str, decimal_comma: bool) -> Option<f64> {
    let plain = cell.chars().filter_map(|sign| match sign {
        ',' | '.' => ((sign == ',') == decimal_comma).then_some('.'),
        '−' => Some('-'),
        _ => (sign.is_ascii_alphanumeric() || "+-".contains(sign)).then_some(sign),
    });
    NUMBERS[usize::from(decimal_comma)].is_match(cell).then(|| plain.collect::<String>().parse().ok())?
}

fn is_number(cell: &str) -> bool {
    NUMBERS.iter().any(|pattern| pattern.is_match(cell))
}

/// The one that cuts most rows into one number of cells, if those start with a row of names.
fn find_delimiter(text: &str) -> u8 {
    let merit = |&delimiter: &u8| {
        let sample = Vec::from_iter(rows(text, delimiter).take(SAMPLED_ROWS));
        let (cells, count) = commonest(sample.iter().map(|(_, cells)| cells.len()));
        let has_names = sample
            .iter()
            .find(|(_, own)| own.len() == cells)
            .is_some_and(|(_, own)| !own.iter().all(|cell| is_number(cell)));
        (cells > 1 && 2 * count > sample.len().saturating_sub(3)).then_some((has_names, count))
    };
    DELIMITERS.into_iter().rev().max_by_key(merit).filter(|best| merit(best).is_some()).unwrap_or(b',')
}

impl Table {
    /// Reads the whole file.
    pub fn open(path: impl AsRef<Path>) -> Result<Table> {
        Table::open_with(path, TableOptions::new())
    }

    /// The same, with what it should not find out for itself.
    pub fn open_with(path: impl AsRef<Path>, options: TableOptions) -> Result<Table> {
        let path = path.as_ref();
        let bytes = fs::read(path).map_err(|error| Error::file(path, error))?;
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        if let Some(at) = text.find('\0').or(text.find('\u{fffd}').filter(|_| is_damaged)) {
            let line = text[..at].matches('\n').count() + 1;
            return Err(Error::file(
                path,
                format_args!("line {line} is not text in UTF-8. Save the file as \"CSV UTF-8\""),
            ));
        }
        // Excel takes a first line such as `sep=;` for the delimiter.
        let told = text.trim_start_matches('"').strip_prefix("sep=").and_then(|rest| rest.bytes().next());
        let delimiter = options.delimiter.or(told).unwrap_or_else(|| find_delimiter(&text));
        // The reader lets an open quote run to the end, so a last row of our own must come out whole.
        let mut rows = Vec::from_iter(rows(&format!("{text}\n\0"), delimiter).skip(told.is_some().into()));
        if let Some((line, _)) = rows.pop().filter(|(_, cells)| *cells != ["\0"]) {
            return Err(blame(path, format_args!("line {line} opens a quote that is never closed")));
        }
        let names = match options.names {
            Some(names) => names,
            None => {
                let header = find_header(&rows, options.header_line).map_err(|cause| blame(path, cause))?;
                rows.drain(..=header).next_back().map(|(_, names)| names).unwrap_or_default()
            }
        };
        if let Some((line, cells)) =
            rows.iter().find(|(_, cells)| width(cells) > width(&names) || cells.len() < width(&names))
        {
            let cause = format_args!(
                "line {line} has {} cells, but there are {} columns: {names:?}",
                cells.len(),
                width(&names)
            );
            return Err(blame(path, cause));
        }
        let cells = || rows.iter().flat_map(|(_, cells)| cells).filter(|cell| cell.contains([',', '.']));
        let only = |comma: bool| cells().any(|cell| number(cell, comma).is_some() && number(cell, !comma).is_none());
        let decimal_comma = options.decimal_comma.or_else(|| match (only(false), only(true)) {
            // `1.234` is no thousand where commas part the cells and no number has one.
            (false, false) => {
                (delimiter != b';' && !cells().any(|cell| cell.contains(',') && is_number(cell))).then_some(false)
            }
            (point, comma) => (point != comma).then_some(comma),
        });
        Ok(Table {
            path: path.to_owned(),
            names: names[..width(&names)].to_vec(),
            rows,
            decimal_comma,
            missing: options.missing,
        })
    }

    /// The columns' names.
    pub fn columns(&self) -> &[String] {
        &self.names
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// A name in another letter case serves if none is exact.
    fn find(&self, name: &str) -> Result<usize> {
        let matching =
            |fits: &dyn Fn(&str) -> bool| Vec::from_iter((0..self.names.len()).filter(|&at| fits(&self.names[at])));
        let exact = matching(&|own| own == name);
        match *if exact.is_empty() { matching(&|own| own.to_lowercase() == name.to_lowercase()) } else { exact } {
            [only] => Ok(only),
            [] => Err(blame(&self.path, format_args!("it has no column {name:?}, only {:?}", self.names))),
            _ => Err(blame(&self.path, format_args!("it has several columns named {name:?}"))),
        }
    }

    /// A column's cells.
    pub fn texts(&self, column: &str) -> Result<Vec<&str>> {
        let column = self.find(column)?;
        Ok(self.rows.iter().map(|(_, cells)| &*cells[column]).collect())
    }

    /// `[rows, columns]` in `f32`.
    pub fn numbers(&self, columns: &[&str]) -> Result<Tensor> {
        let places = columns.iter().map(|name| self.find(name)).collect::<Result<Vec<_>>>()?;
        let read = |(line, cells): &Row, place: usize| {
            let cell = &*cells[place];
            let refuse = |why: &str| {
                Err(blame(&self.path, format_args!("line {line}: {:?} is {cell:?}, {why}", self.names[place])))
            };
            match (
                [false, true]
                    .map(|comma| number(cell, comma).filter(|_| self.decimal_comma.is_none_or(|own| own == comma))),
                self.missing,
            ) {
                ([Some(a), Some(b)], _) if a != b => {
                    refuse("which may have a decimal point or a decimal comma. Give `decimal_comma`")
                }
                ([Some(number), _] | [_, Some(number)], _) if (number as f32).is_finite() => Ok(number as f32),
                (_, missing) if ["", "na", "n/a", "nan", "null"].contains(&&*cell.to_lowercase()) => missing
                    .map_or_else(|| refuse("so its number is missing. Give `missing` one"), |number| Ok(number as f32)),
                _ => refuse("which is no number that f32 holds"),
            }
        };
        let numbers = self.rows.iter().flat_map(|row| places.iter().map(move |&place| read(row, place)));
        Ok(Tensor::from_vec(numbers.collect::<Result<_>>()?, [self.len(), places.len()]))
    }

    /// Each row's class in a column as an `i64`, and the classes' names. Those are sorted, as numbers if all are.
    pub fn classes(&self, column: &str) -> Result<(Tensor, Vec<String>)> {
        let mut names = Vec::from_iter(
            BTreeSet::from_iter(self.texts(column)?).into_iter().filter(|name| !name.is_empty()).map(str::to_owned),
        );
        let value = |name: &String| number(name, self.decimal_comma.unwrap_or(true));
        if names.iter().all(|name| value(name).is_some()) {
            names.sort_by(|a, b| value(a).partial_cmp(&value(b)).unwrap_or(Ordering::Equal));
        }
        Ok((self.classes_among(column, &names)?, names))
    }

    /// The same for classes that are known, such as those of the training set.
    pub fn classes_among(&self, column: &str, names: &[String]) -> Result<Tensor> {
        let numbers: BTreeMap<&str, i64> = names.iter().map(String::as_str).zip(0..).collect();
        let class = |(cell, (line, _)): (&str, &Row)| {
            let unknown =
                || blame(&self.path, format_args!("line {line}: {column:?} is {cell:?}, which is not among {names:?}"));
            numbers.get(cell).copied().ok_or_else(unknown)
        };
        Ok(Tensor::from_data(
            self.texts(column)?.into_iter().zip(&self.rows).map(class).collect::<Result<_>>()?,
            [self.len()],
        ))
    }
}

/// The first row that is as wide as most are. A title is narrower, or has few of its cells filled.
fn find_header(rows: &[Row], line: Option<u64>) -> Result<usize, String> {
    if let Some(line) = line {
        return rows
            .iter()
            .position(|(own, _)| *own == line)
            .ok_or_else(|| format!("line {line} is empty, or past the end"));
    }
    let (usual, _) = commonest(rows.iter().take(SAMPLED_ROWS).map(|(_, cells)| width(cells)));
    // pandas leaves the name of its index empty.
    let is_full = |cells: &[String]| width(cells) >= usual && filled(cells) + usize::from(cells[0].is_empty()) >= usual;
    let header = rows.iter().position(|(_, cells)| is_full(cells)).ok_or("it has no rows")?;
    let (line, names) = &rows[header];
    match names.iter().all(|name| name.is_empty() || is_number(name)) {
        true => {
            Err(format!("line {line} has numbers where the columns' names should be. Give `names`, or `header_line`"))
        }
        false => Ok(header),
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({} rows of {:?})", self.len(), self.names)
    }
}
