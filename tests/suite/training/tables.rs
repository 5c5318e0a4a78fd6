//! CSV files and token files.

use oxyfuse::prelude::*;
use std::fs;

fn open(bytes: &[u8], options: TableOptions) -> Result<Table> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Table::open_with(&file, options)
}

#[test]
fn a_table_as_people_save_it_reads_like_a_clean_one() {
    let clean = "text,size,label\n\"a, b; c\",1234.5,no\nzwölf,-0.125,yes\n";
    let saved = [
        clean,
        "\u{feff}text;size;label\r\n\"a, b; c\";1234,5;no\r\nzwölf;-0,125;yes",
        "Sales, by size\n\ntext;size;label\n;;\n\"a, b; c\";1.234,5;no\n\nzwölf;−0,125;yes\n;;\n",
        "Report,,\nMade on,Monday,\ntext,size,label\n\"a, b; c\",\"1,234.5\",no\nzwölf,-.125,yes\n",
        "sep=|\n Text | Size | Label |\na, b; c | 1 234.5 | no |\nzwölf | -1.25E-1 | yes |\n",
        "\ttext\tsize\tlabel\r0\ta, b; c\t1234,5\tno\r1\tzwölf\t-0,125\tyes\r",
    ];
    let wide = Vec::from_iter([0xfeff].into_iter().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes));
    for bytes in saved.map(str::as_bytes).into_iter().chain([&wide[..]]) {
        let (table, text) = (open(bytes, TableOptions::new()).unwrap(), String::from_utf8_lossy(bytes));
        assert_eq!(table.texts("text").unwrap(), ["a, b; c", "zwölf"], "{text}");
        assert_eq!(table.numbers(&["size"]).unwrap().to_vec(), [1234.5, -0.125], "{text}");
        let (labels, names) = table.classes("label").unwrap();
        assert_eq!((labels.to_vec(), names), (vec![0.0, 1.0], vec!["no".to_owned(), "yes".to_owned()]));
    }
}

#[test]
fn what_cannot_be_read_for_sure_names_its_line_and_its_mend() {
    let new = TableOptions::new;
    let read = |bytes: &[u8], options| open(bytes, options).and_then(|table| table.numbers(&["x"])).map(|x| x.to_vec());
    let cases: [(&[u8], &str, _); 9] = [
        (
            b"x;y\n\n1.234;2\n",
            "line 3: \"x\" is \"1.234\", which may have a decimal point",
            Some((new().decimal_comma(true), 1234.0)),
        ),
        (b"x,y\n\"1,234\",2\n", "line 2: \"x\" is \"1,234\", which may have", Some((new().decimal_comma(true), 1.234))),
        (b"x,y\nN/A,2\n", "line 2: \"x\" is \"N/A\", so its number is missing", Some((new().missing(-1.0), -1.0))),
        (b"1,2\n", "line 1 has numbers where the columns' names should be", Some((new().names(&["x", "y"]), 1.0))),
        (b"x,y\n1,2\n3,4\n3,5,4\n", "line 4 has 3 cells, but there are 2 columns", None),
        (b"x,y\n1,2\n3,gr\xf6\xdfe\n", "line 3 is not text in UTF-8", None),
        (b"a,b\n1,2\n", "no column \"x\", only [\"a\", \"b\"]", None),
        (b"", "it has no rows", None),
        (b"x,y\n1,\"a\n2,b\n3,c\n", "line 2 opens a quote that is never closed", None),
    ];
    for (bytes, message, mend) in cases {
        let error = read(bytes, new()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        mend.into_iter().for_each(|(options, number)| assert_eq!(read(bytes, options).unwrap(), [number]));
    }
}

#[test]
fn classes_that_are_numbers_are_sorted_as_numbers() {
    for (text, wanted) in
        [("x;y\n10.0;a\n2.0;b\n-3;c\n", ["-3", "2.0", "10.0"]), ("x;y\n10,5;a\n2,5;b\n1;c\n", ["1", "2,5", "10,5"])]
    {
        assert_eq!(open(text.as_bytes(), TableOptions::new()).unwrap().classes("x").unwrap().1, wanted);
    }
}

#[test]
fn token_files_give_their_windows_with_or_without_a_header() {
    let folder = tempfile::tempdir().unwrap();
    let ids = |ids: std::ops::Range<u16>| Vec::from_iter(ids.flat_map(u16::to_le_bytes));
    let npy = [
        &b"\x93NUMPY\x01\x00\x40\x00"[..],
        format!("{:64}", "{'descr': '<u2', 'fortran_order': False, 'shape': (4,)}").as_bytes(),
    ]
    .concat();
    let files = [
        ids(0..8),
        vec![],
        [&[20240520, 1, 4].map(u32::to_le_bytes).concat()[..], &[0; 1012], &ids(10..14)].concat(),
        [npy, ids(65000..65004)].concat(),
    ];
    let paths = Vec::from_iter((0..4).map(|at| folder.path().join(at.to_string())));
    paths.iter().zip(&files).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    let tokens = TokenFiles::open(&paths, DType::U16, 3).unwrap();
    let (inputs, targets) = tokens.batch(&[3, 1, 2]);
    assert_eq!((tokens.len(), inputs.to_data::<i64>()), (4, vec![65000, 65001, 65002, 3, 4, 5, 10, 11, 12]));
    assert!(targets.equal(&(inputs + 1)));
    assert!(TokenFiles::open(&paths[3..], DType::U32, 3).unwrap_err().to_string().contains("is not for a row of u32"));
    for (path, whole) in paths.iter().zip(files).skip(2) {
        fs::write(path, &whole[..whole.len() - 2]).unwrap();
        let error = TokenFiles::open([path], DType::U16, 1).unwrap_err().to_string();
        assert!(error.contains("it has 3 ids, but its header says 4"), "{error}");
    }
}
