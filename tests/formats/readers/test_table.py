import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from fsodkit.errors import InputError
from fsodkit.formats.labels import read_labels
from fsodkit.formats.spreadsheet import escape_formula, unescape_formula
from fsodkit.structures.shapely_conversion import convert_to_shapely
from tests.label_files import rows, write, write_image

HEADER = "image,xmin,ymin,xmax,ymax,label\n"


def read(directory, text, **options):
    return read_labels((), write(directory / "boxes.csv", text), **options)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.tif,10.5,20,1230,40,chêne\n",
        "image,label,score,xmin_px,ymin_px,xmax_px,ymax_px\na.tif,chêne,1,10.5,20,1230,40",
        "\ufeffLabel; Image_Path ;XMax;X Min;YMAX;ymin\r\n\r\nchêne;a.tif;1230;10,5;40;20\r\n;;;;;\r\n",
        "sep=;\nSurvey, 2024\nimage;xmin;ymin;xmax;ymax;class\na.tif;10,5;20;1.230;40;chêne\n",
        'filename,xmin,ymin,xmax,ymax,class,\n"a.tif", 10.5, 20,"1,230",4e1,"chêne",\n',
        "image\txmin\tymin\txmax\tymax\tlabel\ra.tif\t10,5\t20\t1 230\t40\tchêne\r",
        "image,xmin,ymin,xmax,ymax,xmin_px,ymin_px,xmax_px,ymax_px,label\na.tif,5e5,0,6e5,9,10.5,20,1230,40,chêne",
    ],
)
def test_table_dialects_give_the_same_result(tmp_path, text):
    assert rows(read(tmp_path, text)) == [("a", "chêne", [10.5, 20, 1230, 40])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + 'a,1,2,"1,230",40,ship', "line 2: '1,230' could have a decimal mark or a thousands"),
        (HEADER.replace(",", ";") + "a;1;2;1.230;40;ship", "line 2: '1.230' could have"),
        (HEADER + "a,10,5,20,30,40,ship", "line 2: 7 cells under 6 columns"),
        (HEADER + "\na,1,nan,3,4,ship", "line 3: ymin must be a number, not 'nan'"),
        (HEADER + "a,1,2,3", "line 2: ymax must be a number"),
        (HEADER + 'a,1,2,3,4,"ship\nb,1,2,3,4,ship', "Check its quotes"),
        (HEADER + ",1,2,3,4,ship", "line 2: the image is blank"),
        ("image,xmin,ymin,xmax,ymax,XMIN\n", "two columns named 'XMIN'"),
        ("image,x,y,w,h\n", "no header with the columns xmin"),
    ],
)
def test_ambiguous_tables_are_rejected_with_the_line_number(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,100,80,ship,26,10,38,70",
        "a.png,26,10,38,70,ship\nb.png,,,,,\n",
        "image,x1,y1,x2,y2,class_name\na.png,26,10,38,70,ship",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "ship,26,10,12,60,a.png,100,80",
        "image,cx,cy,w,h,angle,label\na.png,32,40,60,12,90,ship",
        "image,x_center,y_center,width,height,theta,label\na.png,32,40,60,12,1.570796,ship",
        "image;cx;cy;w;h;Angle (rad);label\na.png;32;40;60;12;-1,570796;ship",
        "image,xmin,ymin,xmax,ymax,rotation,label\na.png,2,34,62,46,90,ship",
        "image,x1,y1,x2,y2,x3,y3,x4,y4,label\na.png,32,10,38,40,32,70,26,40,ship",
    ],
)
def test_box_conventions_give_the_same_box(tmp_path, text):
    write_image(tmp_path / "a.png")
    write(tmp_path / "boxes.csv", text)
    assert rows(read_labels([tmp_path])) == [("a", "ship", [26, 10, 38, 70])]


def test_label_studio_csv_has_regions_in_percent(tmp_path):
    region = '{"x": 26, "y": 12.5, "width": 12, "height": 75, "rectanglelabels": ["ship"]}'.replace('"', '""')
    write(tmp_path / "export.csv", f'annotation_id,id,image,label,lead_time\n1,1,a.png,"[{region}]",3.5\n')
    write_image(tmp_path / "a.png")
    assert rows(read_labels([tmp_path])) == [("a", "ship", [26, 10, 38, 70])]


def test_a_rotated_box_keeps_its_clockwise_polygon(tmp_path):
    data = read(tmp_path, "image,cx,cy,w,h,angle_deg,label\na.png,88,88,50,10,30,ship")
    assert rows(data) == [("a", "ship", [63.85, 71.17, 112.15, 104.83])]
    assert convert_to_shapely(data.dataset.instances)[0].contains(shapely.Point(105, 98))


def test_a_row_with_no_box_is_an_empty_image_and_one_with_no_class_is_counted(tmp_path):
    data = read(tmp_path, HEADER + "a,1,2,3,4,ship\nb,,,,,\na,1,2,3,4,\n")
    assert ([image.id for image in data.dataset.images], len(data.dataset.instances)) == (["a", "b"], 1)
    assert data.warning_counts == {"labels dropped for having no class": 1}


def test_one_image_needs_no_image_or_class_column(tmp_path):
    labels = write(tmp_path / "boxes.csv", "xmin,ymin,xmax,ymax\n1,2,3,4\n")
    assert rows(read_labels([write_image(tmp_path / "a.png")], labels)) == [("a", "object", [1, 2, 3, 4])]
    with pytest.raises(InputError, match="Add an 'image' column"):
        read_labels([tmp_path / "a.png", write_image(tmp_path / "b.png")], labels)


def test_scores_flags_and_escaped_cells(tmp_path):
    text = "image,label,score,xmin,ymin,xmax,ymax,difficult\n'-a.tif,'=1+1,0.25,1,2,3,4,TRUE\n"
    data = read(tmp_path, text)
    assert rows(data) == [("-a", "=1+1", [1, 2, 3, 4])]
    assert (data.dataset.instances.scores[0], data.dataset.instances.difficult[0]) == (0.25, True)


@given(st.text("='+-@\t\r a"))
def test_escaped_text_starts_no_formula_and_round_trips(text):
    assert not escape_formula(text).startswith(tuple("=+-@\t\r"))
    assert unescape_formula(escape_formula(text)) == text
