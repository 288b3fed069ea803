"""`sahi_tile SCENE DIRECTORY SIZE OVERLAP`: tile a scene to PNG with SAHI."""

import sys

from sahi.slicing import slice_image

if __name__ == "__main__":
    scene, directory = sys.argv[1:3]
    size, overlap = map(int, sys.argv[3:])
    slice_image(
        scene,
        output_file_name="scene",
        output_dir=directory,
        slice_height=size,
        slice_width=size,
        overlap_height_ratio=overlap / size,
        overlap_width_ratio=overlap / size,
        out_ext=".png",
    )
