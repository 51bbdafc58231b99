//! Counts a classifier's predictions by answer, and lays them out as a matrix of a readable size.

use std::collections::BTreeMap;

use anyhow::Result;
use indexmap::IndexSet;
use serde::Serialize;

use super::format::FormattedColumn;
use crate::table::{Row, Table, cell};
use crate::text::shorten;

/// With more classes than this, the matrix shows those of the most frequent confusions.
pub const MAX_DRAWN_CLASSES: usize = 16;
const MAX_LABEL_CHARS: usize = 50;
/// In a terminal, the columns are numbered if the classes' names are longer than this in all.
const MAX_HEADER_CHARS: usize = 50;
/// The opacity of a cell that holds all of its class. Dark text can still be read on it.
const MAX_SHADE: f64 = 0.65;
const INVENTED: &str = "(invented)";

/// The output `confusion` of `eval.classification`, with the invented labels pooled.
pub struct ConfusionCounts {
    /// The distinct answers, in order. Everything else refers to a class by its index here.
    classes: IndexSet<String>,
    /// For each class, how often its rows were predicted as each class. `None` is any invented label.
    predictions: Vec<BTreeMap<Option<usize>, u64>>,
}

/// The rows of one class that were given the same wrong prediction.
struct Confusion {
    answer: usize,
    prediction: Option<usize>,
    count: u64,
}

/// A confusion matrix as `page.html` draws it, with a row for each answer.
#[derive(Serialize)]
pub struct ConfusionMatrix {
    columns: Vec<ColumnLabel>,
    rows: Vec<MatrixRow>,
}

#[derive(Serialize)]
struct ColumnLabel {
    name: String,
    /// Whether the column stands for many predictions.
    is_pooled: bool,
}

#[derive(Serialize)]
struct MatrixRow {
    answer: String,
    cells: Vec<MatrixCell>,
}

#[derive(Serialize)]
struct MatrixCell {
    count: u64,
    is_right: bool,
    /// The opacity of the cell's colour.
    shade: f64,
}

/// What a column of the matrix counts. The variants are in the order in which they are drawn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum MatrixColumn {
    Class(usize),
    OtherClasses,
    Invented,
}

impl ConfusionMatrix {
    /// Returns the matrix as text for a terminal, with a dot for each 0.
    pub fn text_columns(&self) -> Vec<FormattedColumn> {
        let name_chars: usize = self.rows.iter().map(|row| row.answer.chars().count()).sum();
        let is_numbered = name_chars > MAX_HEADER_CHARS;
        let answers = self.rows.iter().zip(1..).map(|(row, number): (_, usize)| {
            if is_numbered { format!("{number:>2} {}", row.answer) } else { row.answer.clone() }
        });
        let mut columns = vec![FormattedColumn {
            name: "answer ↓ prediction →".to_owned(),
            is_numeric: false,
            cells: answers.collect(),
        }];
        for (index, label) in self.columns.iter().enumerate() {
            let has_number = is_numbered && !label.is_pooled;
            let name = if has_number { (index + 1).to_string() } else { label.name.clone() };
            let cells = self.rows.iter().map(|row| match row.cells[index].count {
                0 => "·".to_owned(),
                count => count.to_string(),
            });
            columns.push(FormattedColumn { name, is_numeric: true, cells: cells.collect() });
        }
        columns
    }
}

impl ConfusionCounts {
    /// Reads the table twice, so that the invented labels are never held in memory.
    pub fn read(table: &Table) -> Result<Self> {
        let label = |row: &Row, column: &str| -> Result<String> {
            Ok(cell::display(cell::required(row, column)?).into_owned())
        };
        let mut classes: IndexSet<String> =
            table.map(|row| label(&row, "answer"))?.collect::<Result<_>>()?;
        // Classes that are numbers, such as ratings, are sorted by value.
        let value = |class: &str| class.parse().unwrap_or(f64::INFINITY);
        classes.sort_by(|a, b| value(a).total_cmp(&value(b)).then(a.cmp(b)));

        let mut predictions = vec![BTreeMap::new(); classes.len()];
        for row in table.rows()? {
            let row = row?;
            let prediction = classes.get_index_of(&label(&row, "prediction")?);
            if let Some(answer) = classes.get_index_of(&label(&row, "answer")?) {
                *predictions[answer].entry(prediction).or_default() +=
                    cell::number(&row, "count")? as u64;
            }
        }
        Ok(Self { classes, predictions })
    }

    pub fn class_count(&self) -> usize {
        self.classes.len()
    }

    /// Returns a row for each of the `limit` most frequent mistakes.
    pub fn most_frequent(&self, limit: usize) -> Vec<Row> {
        let mut rows = vec![];
        for Confusion { answer, prediction, count } in self.confusions().into_iter().take(limit) {
            let prediction = prediction.map_or(INVENTED, |class| &self.classes[class]);
            rows.push(Row::from_iter([
                ("answer".to_owned(), self.classes[answer].as_str().into()),
                ("prediction".to_owned(), prediction.into()),
                ("count".to_owned(), count.into()),
                ("share of the class".to_owned(), self.share(answer, count).into()),
            ]));
        }
        rows
    }

    pub fn matrix(&self) -> ConfusionMatrix {
        let drawn = self.drawn_classes();
        let column_of = |prediction: &Option<usize>| match *prediction {
            Some(class) if drawn.contains(&class) => MatrixColumn::Class(class),
            Some(_) => MatrixColumn::OtherClasses,
            None => MatrixColumn::Invented,
        };
        let mut predicted: IndexSet<MatrixColumn> =
            drawn.iter().flat_map(|&class| self.predictions[class].keys()).map(column_of).collect();
        predicted.sort();
        let columns: IndexSet<MatrixColumn> =
            drawn.iter().copied().map(MatrixColumn::Class).chain(predicted).collect();

        let mut rows = vec![];
        for &answer in &drawn {
            let mut cells = vec![];
            for &column in &columns {
                let counts = self.predictions[answer].iter();
                let counts = counts.filter(|(prediction, _)| column_of(prediction) == column);
                let count = counts.map(|(_, count)| count).sum();
                // The square root keeps a rare mistake visible.
                let shade = (self.share(answer, count).sqrt() * MAX_SHADE * 100.0).round() / 100.0;
                cells.push(MatrixCell {
                    count,
                    is_right: column == MatrixColumn::Class(answer),
                    shade,
                });
            }
            rows.push(MatrixRow { answer: self.label(MatrixColumn::Class(answer)).name, cells });
        }
        ConfusionMatrix {
            columns: columns.iter().map(|&column| self.label(column)).collect(),
            rows,
        }
    }

    /// Returns all classes if they are few. Otherwise it returns those of the most frequent confusions,
    /// in that order, which puts the two classes of a confusion side by side.
    fn drawn_classes(&self) -> IndexSet<usize> {
        let mut drawn = IndexSet::new();
        if self.classes.len() > MAX_DRAWN_CLASSES {
            for confusion in self.confusions() {
                drawn.insert(confusion.answer);
                drawn.extend(confusion.prediction);
            }
        }
        drawn.extend(0..self.classes.len());
        drawn.truncate(MAX_DRAWN_CLASSES);
        drawn
    }

    /// Returns the mistakes, the most frequent first.
    fn confusions(&self) -> Vec<Confusion> {
        let mut confusions = vec![];
        for (answer, predictions) in self.predictions.iter().enumerate() {
            for (&prediction, &count) in predictions {
                if prediction != Some(answer) {
                    confusions.push(Confusion { answer, prediction, count });
                }
            }
        }
        confusions.sort_by_key(|confusion| std::cmp::Reverse(confusion.count));
        confusions
    }

    /// Returns the fraction of the class's rows that `count` makes up.
    fn share(&self, class: usize, count: u64) -> f64 {
        let support: u64 = self.predictions[class].values().sum();
        count as f64 / support.max(1) as f64
    }

    fn label(&self, column: MatrixColumn) -> ColumnLabel {
        let name = match column {
            MatrixColumn::Class(class) => &self.classes[class],
            MatrixColumn::OtherClasses => "(other)",
            MatrixColumn::Invented => INVENTED,
        };
        let is_pooled = !matches!(column, MatrixColumn::Class(_));
        ColumnLabel { name: shorten(name, MAX_LABEL_CHARS), is_pooled }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn counts(cells: &[Value]) -> ConfusionCounts {
        let file = tempfile::NamedTempFile::new().unwrap();
        let line = |cell: &Value| {
            format!("{}\n", json!({"answer": cell[0], "prediction": cell[1], "count": cell[2]}))
        };
        let lines: String = cells.iter().map(line).collect();
        std::fs::write(file.path(), lines).unwrap();
        ConfusionCounts::read(&Table { name: "c".to_owned(), path: file.path().into() }).unwrap()
    }

    fn column_names(matrix: &ConfusionMatrix) -> Vec<&str> {
        matrix.columns.iter().map(|column| column.name.as_str()).collect()
    }

    fn row_counts(row: &MatrixRow) -> Vec<u64> {
        row.cells.iter().map(|cell| cell.count).collect()
    }

    #[test]
    fn a_few_classes_are_all_drawn_and_invented_labels_share_a_column() {
        let mut cells = vec![json!([10, "10", 5]), json!([10, 2, 1]), json!([2, null, 4])];
        cells.extend((0..3000).map(|index| json!([1, format!("made up {index}"), 1])));
        let matrix = counts(&cells).matrix();
        assert_eq!(column_names(&matrix), ["1", "2", "10", "(invented)"]);
        let rows: Vec<Vec<u64>> = matrix.rows.iter().map(row_counts).collect();
        assert_eq!(rows, [[0, 0, 0, 3000], [0, 0, 0, 4], [0, 1, 5, 0]]);
        let are_right: Vec<bool> = matrix.rows[2].cells.iter().map(|cell| cell.is_right).collect();
        assert_eq!(are_right, [false, false, true, false]);
    }

    #[test]
    fn in_a_terminal_long_names_are_numbered() {
        let columns = |name: &str| -> Vec<String> {
            let cells = [json!([name, name, 7]), json!(["z", name, 2]), json!(["z", "?", 1])];
            let columns = counts(&cells).matrix().text_columns();
            columns
                .iter()
                .map(|column| format!("{}: {}", column.name, column.cells.join(",")))
                .collect()
        };
        assert_eq!(
            columns("a"),
            ["answer ↓ prediction →: a,z", "a: 7,2", "z: ·,·", "(invented): ·,1"]
        );
        let long = "a".repeat(MAX_HEADER_CHARS);
        let numbered = columns(&long);
        assert_eq!(numbered[0], format!("answer ↓ prediction →:  1 {long}, 2 z"));
        assert_eq!(numbered[1..], ["1: 7,2", "2: ·,·", "(invented): ·,1"]);
    }

    #[test]
    fn of_many_classes_the_most_confused_are_drawn_and_their_rows_stay_whole() {
        let mut cells = vec![];
        for class in 0..77 {
            cells.push(json!([class, class, 99 - class]));
            cells.push(json!([class, (class + 30) % 77, class + 1]));
        }
        let counts = counts(&cells);
        let matrix = counts.matrix();
        let names = column_names(&matrix);
        assert_eq!(names[..4], ["76", "29", "75", "28"]);
        assert_eq!(names[MAX_DRAWN_CLASSES..], ["(other)"]);
        let totals: Vec<u64> = matrix.rows.iter().map(|row| row_counts(row).iter().sum()).collect();
        assert_eq!(totals, [100; MAX_DRAWN_CLASSES]);
        assert_eq!(
            json!(counts.most_frequent(1)),
            json!([{"answer": "76", "prediction": "29", "count": 77, "share of the class": 0.77}])
        );
    }
}
